/* The bytes that the doctor moves. It shares no code with the library's copies and digests. */
#ifndef CLI_DOCTOR_SAMPLE_H
#define CLI_DOCTOR_SAMPLE_H

#include "common/base/error.h"

/* Starts zeroed, and must not move. */
typedef struct sample {
    wsync_view view;
    int64_t words;
    uint64_t *image; /* on the host, where it is the view's memory too */
} sample;

/* Destroy it after a failure too. */
WSYNC_MUST_USE wsync_status sample_create(sample *self, wsync_device device, uint64_t bytes,
                                          wsync_error *error);
void sample_destroy(sample *self);

/* Both are complete on return. Two seeds give different values for every word, and a difference is
 * WSYNC_ERR_CORRUPT. */
WSYNC_MUST_USE wsync_status sample_fill(sample *self, uint64_t seed, wsync_error *error);
WSYNC_MUST_USE wsync_status sample_check(sample *self, uint64_t seed, wsync_error *error);

#endif

/* One end of a try of one transport, in a worker's process. */
#ifndef CLI_DOCTOR_PROBE_H
#define CLI_DOCTOR_PROBE_H

#include <weightsync/weightsync.h>

#include "cli/doctor/sample.h"
#include "cli/options.h"
#include "common/settings/settings.h"

/* In this order. Closing follows whichever has failed. */
typedef enum probe_step {
    PROBE_OPEN,
    PROBE_CONNECT, /* one update, which is verified */
    PROBE_TIME,    /* a few more */
    PROBE_CLOSE
} probe_step;

typedef struct probe_order {
    probe_step step;
    wsync_role role;
    transport_kind kind;
    wsync_device device;
    uint64_t bytes;
    uint64_t seed;
    char endpoint[SETTINGS_TEXT_BYTES];
} probe_order;

typedef struct probe_answer {
    wsync_error error;                  /* its status is the step's */
    bool was_accepted;                  /* from a producer: the handshake has succeeded */
    double seconds;                     /* from a producer: of its quickest update */
    char endpoint[SETTINGS_TEXT_BYTES]; /* from a producer */
} probe_answer;

/* Starts zeroed, but for `given`. */
typedef struct probe {
    const options *given;
    sample bytes;
    wsync_producer *producer;
    wsync_consumer *consumer;
    int64_t version;
} probe;

void probe_run(probe *self, const probe_order *order, probe_answer *answer);

#endif

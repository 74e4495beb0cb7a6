/* The floor of an update: how long a plain copy of as many bytes takes. */
#ifndef CLI_TRIAL_FLOOR_H
#define CLI_TRIAL_FLOOR_H

#include "common/base/error.h"

/* The copy that floor_measure times between these two places, in words. */
const char *floor_method(wsync_device source, wsync_device target);

/* The median of several warm copies. Takes twice `bytes` of memory until it returns. */
WSYNC_MUST_USE wsync_status floor_measure(wsync_device source, wsync_device target, uint64_t bytes,
                                          double *seconds, wsync_error *error);

#endif

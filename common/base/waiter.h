/* Lets a handle's waits be cancelled, and calls its observer during them. */
#ifndef COMMON_BASE_WAITER_H
#define COMMON_BASE_WAITER_H

#include <stdatomic.h>

#include "common/base/clock.h"
#include "common/base/error.h"

/* A wait sleeps no longer than this between calls of waiter_check. */
#define WAITER_INTERVAL (50 * MILLISECOND)

typedef struct waiter {
    atomic_bool cancelled;    /* set from any thread or a signal handler */
    atomic_bool *cancel_flag; /* if not NULL, this flag is used in place of `cancelled` */
    wsync_observer observer;
    void *context;
    int64_t observed_at;
    wsync_progress progress; /* passed to the observer; the owner updates it */
} waiter;

void waiter_init(waiter *self, wsync_observer observer, void *context);

/* Gives WSYNC_ERR_CANCELLED if the observer says so, or after a cancel, which it then clears. It
 * may call the observer, so hold no lock. */
WSYNC_MUST_USE wsync_status waiter_check(waiter *self, int64_t now, wsync_error *error);

#endif

/* The outcome of one snapshot, which the caller and the snapshot thread share. */
#ifndef PRODUCER_SNAPSHOT_DELIVERY_H
#define PRODUCER_SNAPSHOT_DELIVERY_H

#include <pthread.h>

#include <weightsync/weightsync.h>

#include "common/base/waiter.h"

/* The producer holds it until delivery_settle. `cancelled` ends waits, and must last until then. */
WSYNC_MUST_USE wsync_status delivery_create(int64_t version, atomic_bool *cancelled,
                                            wsync_delivery **made, wsync_error *error);
/* For the caller, who gives it up by wsync_delivery_destroy. */
wsync_delivery *delivery_share(wsync_delivery *self);

/* Takes over `report`, which may be NULL. It logs a failure that nobody is waiting for, unless the
 * caller `is_told` by other means. */
void delivery_settle(wsync_delivery *self, const wsync_error *outcome, wsync_report *report,
                     bool is_told);

/* A condition whose waits go by the library's clock. */
void condition_init(pthread_cond_t *self);
void condition_wait(pthread_cond_t *self, pthread_mutex_t *lock, int64_t longest);

#endif

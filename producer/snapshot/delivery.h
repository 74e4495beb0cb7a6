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

/* ---- A snapshot that is offered by invitation ----
 *
 * The thread opens the offer and waits. One of the caller's threads then invites consumers, as in a
 * `before_offer`, and says whether a further offer of the same snapshot follows. */

/* On the thread: returns once the caller has invited, or has given up the delivery. It fails if
 * *ends becomes true. */
WSYNC_MUST_USE wsync_status delivery_await_invitations(wsync_delivery *self, uint64_t listing,
                                                       const atomic_bool *ends, wsync_error *error);
/* On the thread: takes over the delivery of the offer that follows, or gives NULL. */
wsync_delivery *delivery_take_next(wsync_delivery *self);

/* For the caller: waits until consumers can be invited, and gives the offer's listing. False if the
 * delivery is done instead. It ends by the thread's own deadlines, and not by a cancel. */
bool delivery_await_offer(wsync_delivery *self, uint64_t *listing);
/* Lets that offer go on. With `next`, a further offer follows it, whose delivery that is. */
WSYNC_MUST_USE wsync_status delivery_end_inviting(wsync_delivery *self, wsync_delivery **next,
                                                  wsync_error *error);

/* A condition whose waits go by the library's clock. */
void condition_init(pthread_cond_t *self);
void condition_wait(pthread_cond_t *self, pthread_mutex_t *lock, int64_t longest);

#endif

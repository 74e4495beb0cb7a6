/* The course of one update, whichever way its tensors come in: open, offer, fill the lanes, finish
 * and close. Unless noted, call these without the event loop's lock. */
#ifndef PRODUCER_SEND_SENDING_H
#define PRODUCER_SEND_SENDING_H

#include "producer/producer.h"

WSYNC_MUST_USE wsync_status sending_check_idle(const wsync_producer *self, wsync_error *error);

/* `options` and `report`, which becomes NULL, are optional. Unless this fails, sending_close must
 * follow. */
WSYNC_MUST_USE wsync_status sending_open(wsync_producer *self, const wsync_publish_options *options,
                                         wsync_report **report, wsync_error *error);

/* The same with no checks, for the worker. */
void sending_start(wsync_producer *self, const wsync_publish_options *options, uint64_t revision);
/* What sending_open checks. *options gets what was `given`, which is optional, and the defaults for
 * what the caller's release lacks. The publish is a new *revision, even if this fails. */
WSYNC_MUST_USE wsync_status sending_check(wsync_producer *self, const wsync_publish_options *given,
                                          wsync_publish_options *options, uint64_t *revision,
                                          wsync_error *error);

/* Takes the thread's current GPU if the `transport` setting needs one. */
WSYNC_MUST_USE wsync_status sending_claim_gpu_if_forced(resources *own, wsync_error *error);

/* Returns once it is known who takes part, which may be nobody. */
WSYNC_MUST_USE wsync_status sending_offer(wsync_producer *self, wsync_error *error);

/* With the lock held: shows consumers and the other ranks that this one is at work, and fails if
 * another rank has. */
WSYNC_MUST_USE wsync_status sending_note_work(wsync_producer *self, int64_t now,
                                              wsync_error *error);

/* Announces what is ready, without waiting. It costs next to nothing when called often. */
WSYNC_MUST_USE wsync_status sending_tend(wsync_producer *self, wsync_error *error);
/* Returns once the lane has a free slot or no readers. */
WSYNC_MUST_USE wsync_status sending_await_slot(wsync_producer *self, const lane *filled,
                                               wsync_error *error);
/* Returns once every consumer has its outcome. */
WSYNC_MUST_USE wsync_status sending_await_outcomes(wsync_producer *self, wsync_error *error);

bool sending_has_readers(const wsync_producer *self);

/* Ends the update, unless it is over: aborts it if `status` is a failure, whose cause must be in
 * the update's `failure`. No copy is running afterwards. Gives the update's result. */
wsync_status sending_end(wsync_producer *self, wsync_status status);
/* After sending_end. True if the update was only one round of the publish, whose next round has now
 * been opened: send the same tensors again. */
bool sending_resume(wsync_producer *self);
/* After sending_end: hands over the result. `report` is optional. */
wsync_status sending_close(wsync_producer *self, wsync_report **report, wsync_error *error);

#endif

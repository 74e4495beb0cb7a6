/* A consumer with apply = atomic, as the engine's thread sees it.
 *
 * Its own machine has no producer: it only keeps the engine's state, and is given offers from the
 * spare. These take the place of the steps that would talk to one. */
#ifndef CONSUMER_ATOMIC_ATOMIC_H
#define CONSUMER_ATOMIC_ATOMIC_H

#include "consumer/consumer.h"

/* Sets the consumer's `atomic`, on failure too. */
WSYNC_MUST_USE wsync_status atomic_start(wsync_consumer *consumer, const wsync_settings *chosen,
                                         wsync_error *error);
void atomic_close(wsync_consumer *consumer);
/* Takes NULL. */
void atomic_destroy(atomic_side *self);
void atomic_release(wsync_consumer *consumer);

/* After a bind or a select: tells the worker, unless an update is open. */
WSYNC_MUST_USE wsync_status atomic_note_binding(wsync_consumer *consumer, wsync_error *error);
/* After the machine's state has changed: lets the producer know with the next ping. */
void atomic_show_state(wsync_consumer *consumer);

/* Opens the consumer's update if a version is staged within `patience`. */
WSYNC_MUST_USE wsync_status atomic_poll(wsync_consumer *consumer, int64_t patience,
                                        wsync_error *error);
bool atomic_has_joined(wsync_consumer *consumer);

/* Like apply_stream. */
WSYNC_MUST_USE wsync_status atomic_apply(wsync_update *update, wsync_stream stream,
                                         wsync_error *error);
/* The next batch of a load that has its options and device; *batch stays NULL at the end. */
WSYNC_MUST_USE wsync_status atomic_next_batch(wsync_update *update, const wsync_batch **batch,
                                              wsync_error *error);

/* In place of the producer's grant: agrees with the other ranks, and commits. */
WSYNC_MUST_USE wsync_status atomic_commit(wsync_update *update, wsync_error *error);
/* The update is over, either way, and the device has finished with the spare. */
void atomic_end(wsync_update *update);

#endif

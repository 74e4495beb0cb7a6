/* A consumer's connections: rank 0's, whose machine holds the consumer's state, and one for each
 * other rank that it reads. */
#ifndef CONSUMER_INPUT_CONNECTION_SET_H
#define CONSUMER_INPUT_CONNECTION_SET_H

#include "consumer/input/connection.h"
#include "consumer/input/listener.h"

/* Starts zeroed. Only the caller's thread changes the list, and under the lock. */
typedef struct connection_set {
    connection **connections; /* by rising rank, from rank 0's */
    size_t count;
    size_t capacity;
    size_t turn; /* so that no rank is always looked at last */
    input_listener listener;
} connection_set;

/* The rest of these are called without the lock. */
WSYNC_MUST_USE wsync_status connection_set_init(connection_set *self, resources *own,
                                                wsync_error *error);
event_loop_hooks connection_set_hooks(connection_set *self);
/* After event_loop_stop: unmaps everything, and tells every rank so. */
void connection_set_say_goodbye(connection_set *self);
void connection_set_destroy(connection_set *self);

/* Between updates: connects to the ranks that have pieces in `sourced`, and leaves all others but
 * rank 0. Both arguments are NULL for rank 0 alone. */
WSYNC_MUST_USE wsync_status connection_set_arrange(connection_set *self, const shard_map *holders,
                                                   const source_choice *sourced,
                                                   wsync_error *error);

/* Before rank 0's offer is accepted: waits until the other ranks know this consumer. They wait for
 * whoever has accepted, and cannot notice the death of a consumer that they do not know. */
WSYNC_MUST_USE wsync_status connection_set_await_welcomes(connection_set *self, wsync_error *error);
/* After rank 0's offer has been accepted: waits for the matching one of another rank. */
WSYNC_MUST_USE wsync_status connection_set_take_offer(connection_set *self, connection *other,
                                                      wsync_error *error);
/* Acks what the device has read of each. */
WSYNC_MUST_USE wsync_status connection_set_ack(connection_set *self, bool waits_for_all,
                                               wsync_error *error);
/* Acks meanwhile, until connection *index has a chunk or its end; see `next` in input.h. Gives the
 * chunk's size, or 0, and the manifest's entries that have come. A chunk marks the consumer as
 * written to. */
WSYNC_MUST_USE wsync_status connection_set_await_chunk(connection_set *self, size_t *index,
                                                       uint64_t *size, blob *entries,
                                                       wsync_error *error);
/* Waits for all that the ranks have said so far, and fails if one had ended the update. */
WSYNC_MUST_USE wsync_status connection_set_await_echoes(connection_set *self, wsync_error *error);
/* After the last read: gets the other ranks' word that what was read from them was sound. */
WSYNC_MUST_USE wsync_status connection_set_commit_other_ranks(connection_set *self,
                                                              wsync_error *error);

/* With the lock held. */
void connection_set_fail(connection_set *self, const wsync_error *cause);

#endif

/* A consumer's connections: rank 0's, whose machine holds the consumer's state, and one for each
 * other rank that it reads. An update that fails on one fails on all. */
#ifndef CONSUMER_INPUT_CONNECTION_SET_H
#define CONSUMER_INPUT_CONNECTION_SET_H

#include "consumer/input/connection.h"

/* Starts zeroed. Only the caller's thread changes the list, and under the lock. */
typedef struct connection_set {
    connection **connections; /* by rising rank, from rank 0's */
    size_t count;
    size_t capacity;
    bool is_busy;       /* the caller is at work that takes a while, but is sure to end */
    int64_t held_until; /* the caller says that it is at work until then */
} connection_set;

/* The rest of these are called without the lock. */
WSYNC_MUST_USE wsync_status connection_set_init(connection_set *self, resources *own,
                                                wsync_error *error);
event_loop_hooks connection_set_hooks(connection_set *self);
/* After event_loop_stop: unmaps everything, and tells every rank so. */
void connection_set_say_goodbye(connection_set *self);
void connection_set_destroy(connection_set *self);

void connection_set_note_busy(connection_set *self, bool is_busy);

/* Between updates: connects to the ranks that have pieces in `sourced`, and leaves all others but
 * rank 0. Both arguments are NULL for rank 0 alone. */
WSYNC_MUST_USE wsync_status connection_set_arrange(connection_set *self, const shard_map *holders,
                                                   const source_choice *sourced,
                                                   wsync_error *error);

/* Before rank 0's offer is accepted: waits until the other ranks know this consumer. They wait for
 * whoever has accepted, and cannot notice the death of a stranger. */
WSYNC_MUST_USE wsync_status connection_set_greet(connection_set *self, wsync_error *error);
/* After rank 0's offer has been accepted: waits for the matching one of another rank. */
WSYNC_MUST_USE wsync_status connection_set_take_offer(connection_set *self, connection *follower,
                                                      wsync_error *error);
/* After the last read: gets the other ranks' word that what was read from them was sound. */
WSYNC_MUST_USE wsync_status connection_set_commit_followers(connection_set *self,
                                                            wsync_error *error);

/* With the lock held. */
void connection_set_fail(connection_set *self, const wsync_error *cause);

#endif

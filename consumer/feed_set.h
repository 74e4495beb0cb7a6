/* A consumer's feeds: rank 0's, whose machine holds the consumer's state, and one for each other
 * rank that it reads. An update that fails on one fails on all. */
#ifndef CONSUMER_FEED_SET_H
#define CONSUMER_FEED_SET_H

#include "consumer/feed.h"

/* Starts zeroed. Only the caller's thread changes the list, and under the lock. */
typedef struct feed_set {
    feed **feeds; /* by rising rank, from rank 0's */
    size_t count;
    size_t capacity;
    bool is_busy;       /* the caller is at work that takes a while, but is sure to end */
    int64_t held_until; /* the caller says that it is at work until then */
} feed_set;

/* The rest of these are called without the lock. */
WSYNC_MUST_USE wsync_status feed_set_init(feed_set *self, party *own, wsync_error *error);
pump_hooks feed_set_hooks(feed_set *self);
/* After pump_stop: unmaps everything, and tells every rank so. */
void feed_set_say_goodbye(feed_set *self);
void feed_set_destroy(feed_set *self);

void feed_set_note_busy(feed_set *self, bool is_busy);

/* Between updates: connects to the ranks that have pieces in `sourced`, and leaves all others but
 * rank 0. Both arguments are NULL for rank 0 alone. */
WSYNC_MUST_USE wsync_status feed_set_arrange(feed_set *self, const atlas *holders,
                                             const sourcing *sourced, wsync_error *error);

/* Before rank 0's offer is accepted: waits until the other ranks know this consumer. They wait for
 * whoever has accepted, and cannot notice the death of a stranger. */
WSYNC_MUST_USE wsync_status feed_set_greet(feed_set *self, wsync_error *error);
/* After rank 0's offer has been accepted: waits for the matching one of another rank. */
WSYNC_MUST_USE wsync_status feed_set_take_offer(feed_set *self, feed *follower, wsync_error *error);
/* After the last read: gets the other ranks' word that what was read from them was sound. */
WSYNC_MUST_USE wsync_status feed_set_commit_followers(feed_set *self, wsync_error *error);

/* With the lock held. */
void feed_set_fail(feed_set *self, const wsync_error *cause);

#endif

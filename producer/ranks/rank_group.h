/* The ranks of one producer, as a group of the collective core.
 *
 * Collective calls are made without the event loop's lock, and honour the event loop's waiter. One
 * that fails because a rank is gone, late or cancelled fails the group, and the next
 * rank_group_arrive forms a new one. */
#ifndef PRODUCER_RANKS_RANK_GROUP_H
#define PRODUCER_RANKS_RANK_GROUP_H

#include "producer/ranks/join.h"

typedef struct rank_group {
    rank_join join;
    int32_t rank;
    int32_t ranks;
    wsync_group *group; /* NULL until it has formed */
    uint64_t formed;    /* how many times it has */
    blob scratch;
} rank_group;

/* Does not wait, and the event loop need not have started. */
void rank_group_init(rank_group *self, resources *own);
/* After event_loop_stop, and before the channel closes. */
void rank_group_destroy(rank_group *self);

/* Runs `first_call`, a collective call for which the other ranks get accept_timeout to arrive. If
 * the group is missing or has failed it forms one, or without `insists` fails. */
WSYNC_MUST_USE wsync_status rank_group_arrive(rank_group *self, bool insists,
                                              wsync_status (*first_call)(void *context,
                                                                         wsync_error *error),
                                              void *context, wsync_error *error);
/* For the calls that follow: the other ranks must now show progress within twice `timeout`. */
void rank_group_begin_wait(rank_group *self);

WSYNC_MUST_USE wsync_status rank_group_reduce(rank_group *self, int64_t *values, size_t count,
                                              wsync_reduction reduction, wsync_error *error);
WSYNC_MUST_USE wsync_status rank_group_gather(rank_group *self, const void *own, size_t size,
                                              void *all, wsync_error *error);
WSYNC_MUST_USE wsync_status rank_group_spread(rank_group *self, void *bytes, size_t size,
                                              int32_t source, wsync_error *error);
/* Gives the blob this size. The others would wait for a rank that cannot, so that fails the
 * group. */
WSYNC_MUST_USE wsync_status rank_group_resize(rank_group *self, blob *bytes, size_t size,
                                              wsync_error *error);

/* Gives rank 0's bytes to all. */
WSYNC_MUST_USE wsync_status rank_group_broadcast(rank_group *self, blob *bytes, wsync_error *error);

/* Adds up `sums` over the ranks. If any rank's outcome is a failure, every rank's becomes the
 * lowest such rank's, after "producer rank N: " unless that is rank 0. That is not a failure of
 * this call. */
WSYNC_MUST_USE wsync_status rank_group_agree(rank_group *self, wsync_error *outcome, int64_t *sums,
                                             size_t count, wsync_error *error);

/* Gives every rank the largest of each value. */
WSYNC_MUST_USE wsync_status rank_group_take_largest(rank_group *self, int32_t *values, size_t count,
                                                    wsync_error *error);

/* The next three are cheap, and the event loop's lock may be held. */

/* Says that this rank is at work. After an exchange, the others give up on a rank that for twice
 * `timeout` has neither called this nor waited in the group. */
void rank_group_keep_waiting(rank_group *self);
/* Fails if another rank has died, left or failed. */
WSYNC_MUST_USE wsync_status rank_group_check(rank_group *self, wsync_error *error);
/* For a rank that will not make the calls that the others expect: fails theirs at once. */
void rank_group_fail(rank_group *self, const wsync_error *failure);

#endif

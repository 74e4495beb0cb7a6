/* The ranks of one producer, as a group of the collective core.
 *
 * All ranks have the same `endpoint`. Rank 0 listens there for consumers, and tells the other ranks
 * where the group meets. rank_group_exchange, rank_group_broadcast and rank_group_agree are
 * collective, are called without the event loop's lock, and honour the event loop's waiter. One
 * that fails because a rank is gone, late or cancelled fails the group, and the next
 * rank_group_exchange forms a new one. */
#ifndef PRODUCER_RANKS_RANK_GROUP_H
#define PRODUCER_RANKS_RANK_GROUP_H

#include <weightsync/collective.h>

#include "common/transport/resources.h"

typedef struct rank_group rank_group;

/* Where this rank listens for consumers: for rank 0, the setting itself. It does not need rank 0,
 * or its name, to exist yet. */
WSYNC_MUST_USE wsync_status rank_group_own_endpoint(const settings *values,
                                                    char endpoint[SETTINGS_TEXT_BYTES],
                                                    wsync_error *error);

/* Does not wait, and the event loop need not have started. `own->values.endpoint` must stay rank
 * 0's. */
WSYNC_MUST_USE wsync_status rank_group_create(rank_group **self, resources *own,
                                              wsync_error *error);
/* After event_loop_stop, and before the channel closes. NULL is allowed. */
void rank_group_destroy(rank_group *self);

/* With the event loop's lock held: answers a MESSAGE_LOCATE. */
void rank_group_receive(rank_group *self, channel_peer from, const message *received);

/* What one rank is about to publish. */
typedef struct rank_header {
    const wsync_error *failure; /* NULL unless this rank cannot publish; all then fail, naming it */
    int64_t version;
    bool partial;
    bool adds;            /* its tensors come one at a time */
    const manifest *held; /* NULL for nothing */
    uint64_t manifest_id; /* changes when `held` does */
    bool has_gpu;
    uint8_t gpu[16];
} rank_header;

/* Begins an update: waits up to accept_timeout for all ranks, and fails on all alike unless they
 * publish the same and their holdings fit together. *encoded is for shard_map_decode, and is valid
 * until the next exchange. *changed is the same on all ranks, and false only if the shard map is
 * that of the last exchange that succeeded. */
WSYNC_MUST_USE wsync_status rank_group_exchange(rank_group *self, const rank_header *header,
                                                span *encoded, bool *changed, wsync_error *error);

/* After an exchange of several ranks: whether any of them has the `digest` setting. */
bool rank_group_wants_digests(const rank_group *self);

/* Between updates, and with more than one rank: gives every rank each one's `size` bytes, waiting
 * for them as an exchange does. Unless it `insists`, it does not form a group that is missing. */
WSYNC_MUST_USE wsync_status rank_group_poll(rank_group *self, bool insists, const void *own,
                                            size_t size, void *all, wsync_error *error);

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

/* NULL for one rank. Valid from an exchange that succeeded until the next exchange. */
wsync_group *rank_group_collective(rank_group *self);

#endif

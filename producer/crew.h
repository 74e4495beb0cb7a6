/* The ranks of one producer, as a group of the collective core.
 *
 * All ranks have the same `endpoint`. Rank 0 listens there for consumers, and tells the other ranks
 * where the group meets. crew_meet, crew_broadcast and crew_agree are collective, are called
 * without the pump's lock, and honour the pump's waiter. One that fails because a rank is gone,
 * late or cancelled fails the group, and the next crew_meet forms a new one. */
#ifndef PRODUCER_CREW_H
#define PRODUCER_CREW_H

#include <weightsync/collective.h>

#include "common/transport/party.h"

typedef struct crew crew;

/* Where this rank listens for consumers: for rank 0, the setting itself. It does not need rank 0,
 * or its name, to exist yet. */
WSYNC_MUST_USE wsync_status crew_own_endpoint(const settings *values,
                                              char endpoint[SETTINGS_TEXT_BYTES],
                                              wsync_error *error);

/* Does not wait, and the pump need not have started. `own->values.endpoint` must stay rank 0's. */
WSYNC_MUST_USE wsync_status crew_create(crew **self, party *own, wsync_error *error);
/* After pump_stop, and before the channel closes. NULL is allowed. */
void crew_destroy(crew *self);

/* With the pump's lock held: answers a MESSAGE_LOCATE. */
void crew_receive(crew *self, channel_peer from, const message *received);

typedef struct crew_intent {
    const wsync_error *failure; /* NULL unless this rank cannot publish; all then fail, naming it */
    int64_t version;
    bool partial;
    const manifest *held; /* NULL for nothing */
    uint64_t manifest_id; /* changes when `held` does */
    bool has_gpu;
    uint8_t gpu[16];
} crew_intent;

/* Begins an update: waits up to accept_timeout for all ranks, and fails on all alike unless they
 * intend the same and their holdings fit together. *encoded is for atlas_decode, and is valid until
 * the next meeting. *changed is the same on all ranks, and false only if the atlas is that of the
 * last meeting that succeeded. */
WSYNC_MUST_USE wsync_status crew_meet(crew *self, const crew_intent *intent, span *encoded,
                                      bool *changed, wsync_error *error);

/* After a meeting of several ranks: whether any of them has the `digest` setting. */
bool crew_wants_digests(const crew *self);

/* Between updates, and with more than one rank: gives every rank each one's `size` bytes, waiting
 * for them as a meeting does. Unless it `insists`, it does not form a group that is missing. */
WSYNC_MUST_USE wsync_status crew_poll(crew *self, bool insists, const void *own, size_t size,
                                      void *all, wsync_error *error);

/* Gives rank 0's bytes to all. */
WSYNC_MUST_USE wsync_status crew_broadcast(crew *self, blob *bytes, wsync_error *error);

/* Adds up `sums` over the ranks. If any rank's outcome is a failure, every rank's becomes the
 * lowest such rank's, after "producer rank N: " unless that is rank 0. That is not a failure of
 * this call. */
WSYNC_MUST_USE wsync_status crew_agree(crew *self, wsync_error *outcome, int64_t *sums,
                                       size_t count, wsync_error *error);

/* Gives every rank the largest of each value. */
WSYNC_MUST_USE wsync_status crew_take_largest(crew *self, int32_t *values, size_t count,
                                              wsync_error *error);

/* The next three are cheap, and the pump's lock may be held. */

/* Says that this rank is at work. After a meeting, the others give up on a rank that for twice
 * `timeout` has neither called this nor waited in the group. */
void crew_keep_waiting(crew *self);
/* Fails if another rank has died, left or failed. */
WSYNC_MUST_USE wsync_status crew_check(crew *self, wsync_error *error);
/* For a rank that will not make the calls that the others expect: fails theirs at once. */
void crew_fail(crew *self, const wsync_error *failure);

/* NULL for one rank. Valid from a meeting that succeeded until the next meeting. */
wsync_group *crew_group(crew *self);

#endif

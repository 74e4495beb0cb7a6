/* The step that every collective on the host is made of: in a round, each rank fills a slot, waits
 * for the others, and may then read every slot. Ranks of one host do it in shared memory, and
 * others over the link. */
#ifndef COMMON_COLLECTIVE_HOST_ROUNDS_H
#define COMMON_COLLECTIVE_HOST_ROUNDS_H

#include "common/collective/host/shm_rounds.h"

/* Starts zeroed. */
typedef struct rounds {
    group_link *link;
    shm_rounds shm_rounds; /* unmapped if the link carries the rounds */
    char *message;         /* for the link: the call, then the slot */
    uint64_t capacity;     /* of a slot; a multiple of SHM_ROUNDS_LINE_BYTES */
    char **slots; /* by rank, from one round until the next; writable only in shared memory */
} rounds;

/* Collective. Shares memory if every rank allows it and can map it. */
WSYNC_MUST_USE wsync_status rounds_open(rounds *self, group_link *link, bool may_share,
                                        wsync_error *error);
void rounds_close(rounds *self);

static inline bool rounds_share_memory(const rounds *self) {
    return self->shm_rounds.memory.data != NULL;
}

/* What this rank fills for the coming round. The last round's slots stay as they are. */
char *rounds_outgoing(const rounds *self);

/* One round, which shares `size` bytes of each rank's slot, or in a broadcast of only the source's.
 * Fails unless all ranks pass the same call. */
WSYNC_MUST_USE wsync_status rounds_wait_for_all(rounds *self, const group_call *call, uint64_t size,
                                                wsync_error *error);

/* One round that gives every rank each rank's `own`, in `slots`, which need not be aligned. */
WSYNC_MUST_USE wsync_status rounds_share(rounds *self, const group_call *call, const void *own,
                                         uint64_t size, wsync_error *error);

/* One round that tells all ranks whether a step went well on all. `outcome` comes in as this
 * rank's result, and goes out as the lowest rank's failure, if any. The round itself still
 * succeeds. */
WSYNC_MUST_USE wsync_status rounds_agree(rounds *self, const group_call *call, wsync_error *outcome,
                                         wsync_error *error);

#endif

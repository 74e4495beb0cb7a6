/* Rounds in shared memory.
 *
 * Each rank has two slots and uses them in turn. It fills one, posts the round's number beside it,
 * and waits for everyone's. Passing a round shows that all have finished with the slots of the one
 * before, so those can be filled again. Every kind of call shares the one count of rounds. */
#ifndef COMMON_COLLECTIVE_HOST_SHM_ROUNDS_H
#define COMMON_COLLECTIVE_HOST_SHM_ROUNDS_H

#include "common/collective/call.h"
#include "common/collective/link.h"
#include "common/memory/shared_buffer.h"

enum {
    SHM_ROUNDS_LINE_BYTES = 64,
    SHM_ROUNDS_SLOT_BYTES = 256 << 10
};

/* Starts zeroed. */
typedef struct shm_rounds {
    shared_buffer memory;
    group_link *link;
    uint32_t round;         /* the last that this rank posted */
    bool is_oversubscribed; /* the ranks outnumber the processors that they may use */
} shm_rounds;

/* Rank 0 creates it, and the others open its ticket. Once all have, each starts it. */
WSYNC_MUST_USE wsync_status shm_rounds_create(shm_rounds *self, group_link *link, blob *ticket,
                                              wsync_error *error);
WSYNC_MUST_USE wsync_status shm_rounds_open(shm_rounds *self, group_link *link, span ticket,
                                            wsync_error *error);
void shm_rounds_start(shm_rounds *self);
void shm_rounds_close(shm_rounds *self);

char *shm_rounds_outgoing(const shm_rounds *self);

/* Sets slots[rank] for every rank. */
WSYNC_MUST_USE wsync_status shm_rounds_wait_for_all(shm_rounds *self, const group_call *call,
                                                    char **slots, wsync_error *error);

#endif

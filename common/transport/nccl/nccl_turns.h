/* The order in which a consumer posts the calls of all its communicators, one for each producer
 * rank.
 *
 * A GPU may run NCCL's kernels one after another, whatever their streams, and each waits for the
 * other ranks. So two consumers that posted the calls of two producers in opposite orders would
 * wait for each other. No fixed order will do, since a rank announces a chunk only once it has the
 * tensors and a free slot. Instead each call gets a number, its turn, by Skeen's algorithm:
 *
 * 1. Each of its consumers proposes a number above all that it has seen.
 * 2. The producer takes the highest, and tells them.
 * 3. A consumer posts the call once no other that it knows of can end with a lower number.
 *
 * Everything here needs the event loop's lock. */
#ifndef COMMON_TRANSPORT_NCCL_NCCL_TURNS_H
#define COMMON_TRANSPORT_NCCL_NCCL_TURNS_H

#include "common/transport/nccl/nccl_worker.h"

/* One communicator's calls. Starts zeroed. */
typedef struct nccl_turns {
    struct nccl_turns *next; /* of the same consumer */
    nccl_worker *worker;     /* which is woken when its turn may have come */
    uint64_t producer;       /* its epoch, which decides between equal turns */
    uint64_t highest;
    uint64_t turns[SETTINGS_MAX_SLOTS]; /* by chunk */

    /* Counts of chunks. */
    uint64_t proposed;
    uint64_t agreed;
    uint64_t posted;
} nccl_turns;

/* Enters it among those of the worker's consumer, and takes it out. */
void nccl_turns_join(nccl_turns *self, nccl_worker *worker);
void nccl_turns_leave(nccl_turns *self);

/* Forgets the calls that are not posted. The next will be for chunk `index`. */
void nccl_turns_restart(nccl_turns *self, uint64_t producer, uint64_t index);

/* Gives the proposal for the next chunk. */
uint64_t nccl_turns_propose(nccl_turns *self);
/* False, with no effect, unless it answers the oldest open proposal and is no lower. */
bool nccl_turns_agree(nccl_turns *self, uint64_t index, uint64_t turn);

/* Whether the next call may be posted. No other communicator's may until it has been. */
bool nccl_turns_is_due(const nccl_turns *self);
void nccl_turns_note_posted(nccl_turns *self);

#endif

/* Compares the copies of a region that several ranks hold, since each consumer reads only one.
 *
 * Each rank takes the digests of its own copies, on the stream that the owner has given the runner.
 * One allreduce of one number then shows whether all agree, and more follow only to name those that
 * do not. */
#ifndef PRODUCER_SEND_DUPLICATES_H
#define PRODUCER_SEND_DUPLICATES_H

#include "common/copy/plan_runner.h"
#include "producer/ranks/rank_update.h"
#include "producer/send/tensor_list.h"

/* A region of this rank's that other ranks hold too. */
typedef struct duplicate {
    uint32_t tensor;   /* in the shard map */
    uint32_t cell;     /* among that tensor's */
    uint32_t original; /* the entry of this rank's list that has its bytes */
    int64_t weight;    /* those of all copies of a region add up to 0 */
} duplicate;

/* Starts zeroed, but for its runner. */
typedef struct duplicates {
    plan_runner runner;
    kept_plan plan;
    uint64_t planned_list;
    bool are_compared; /* in this round */

    uint64_t map_id; /* of the shard map that the rest was found in */
    bool exist;      /* on any ranks */
    duplicate *own;
    size_t count;
    size_t capacity;
    bool *is_duplicate; /* for each entry */
} duplicates;

/* Frees its memory; it can be used again. */
void duplicates_release(duplicates *self);

/* After the exchange of each round. Unless they `are_wanted`, the next two calls do nothing. */
WSYNC_MUST_USE wsync_status duplicates_prepare(duplicates *self, const tensor_list *list,
                                               const rank_update *ranks, bool are_wanted,
                                               wsync_error *error);
/* For a list with no data: queues the digest of an entry that has come, if it needs one. */
WSYNC_MUST_USE wsync_status duplicates_add(duplicates *self, const tensor_list *list,
                                           uint32_t entry, wsync_error *error);
/* Collective, once all entries are there. If copies differ, it fails on all ranks alike. */
WSYNC_MUST_USE wsync_status duplicates_compare(duplicates *self, const tensor_list *list,
                                               rank_update *ranks, wsync_error *error);

#endif

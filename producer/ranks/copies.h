/* Compares the copies of a region that several ranks hold, since each consumer reads only one.
 *
 * Each rank takes the digests of its own copies, beside the others. One allreduce of one number
 * then shows whether all agree, and more follow only to name those that do not. */
#ifndef PRODUCER_RANKS_COPIES_H
#define PRODUCER_RANKS_COPIES_H

#include "common/copy/plan_runner.h"

/* A region of this rank's that other ranks hold too. */
typedef struct shared_region {
    uint32_t tensor; /* in the shard map */
    uint32_t cell;   /* among that tensor's */
    uint32_t entry;  /* of this rank's manifest */
    int64_t weight;  /* those of a region's holders add up to 0 */
} shared_region;

/* Starts zeroed, apart from the plan runner. */
typedef struct copies {
    plan_runner plan_runner;
    kept_plan plan;
    uint64_t planned_source;
    uint64_t shard_map_id; /* that the rest is of */
    bool exist;            /* on any ranks */
    shared_region *own;
    size_t count;
    size_t capacity;
} copies;

struct wsync_producer;

/* Collective, after the meeting. If copies differ, it fails on all ranks alike. */
WSYNC_MUST_USE wsync_status copies_compare(struct wsync_producer *producer, wsync_error *error);

/* Frees its memory. It can be used again. */
void copies_release(copies *self);

#endif

/* The first pass over tensors that are sent through a ring as FP8. It finds their scales, by which
 * lanes then quantise as they pack. None of these is called with the event loop's lock held. */
#ifndef PRODUCER_SEND_QUANTIZER_H
#define PRODUCER_SEND_QUANTIZER_H

#include <weightsync/weightsync.h>

#include "common/copy/plan_runner.h"
#include "producer/source.h"

/* Starts zeroed, but for its plan runner. */
typedef struct quantizer {
    plan_runner plan_runner;
    scale_tables tables;
    uint64_t room[2];
    kept_plan plan;
    uint64_t planned_source;
    bool is_measured; /* the tables are of this update's list */

    /* What the last survey found. */
    uint64_t surveyed_shard_map;
    manifest cut; /* the whole scales of each tensor of which some rank holds part of a block */

    char *mirror; /* pinned room for the GPU's table */
    blob merged;  /* the stream of `cut` */
} quantizer;

/* ---- quantizer.c ---- */

/* Frees its memory; it can be used again. No lane may have a plan. */
void quantizer_release(quantizer *self);

/* Queues the pass over the update's list, unless that has been done. */
WSYNC_MUST_USE wsync_status quantizer_measure_listed(wsync_producer *self, wsync_error *error);

/* For a tensor that is at hand alone: starts its scales afresh, and raises them to fit each part.
 * `tensor` is its entry in the update. The scales are valid for work that is queued before the next
 * start. */
WSYNC_MUST_USE wsync_status quantizer_start_one(wsync_producer *self, const wsync_view *view,
                                                wsync_stream stream, wsync_error *error);
WSYNC_MUST_USE wsync_status quantizer_measure_part(wsync_producer *self, uint32_t tensor,
                                                   const wsync_view *view, byte_range part,
                                                   wsync_error *error);

/* ---- quantizer_check.c ---- */

/* After the ranks have met, and on all of them: agrees on the scales of blocks that shards cut. */
WSYNC_MUST_USE wsync_status quantizer_prepare(wsync_producer *self, wsync_error *error);

/* Fails, with the reason, if a consumer of these tensors could not find the scales by itself. */
WSYNC_MUST_USE wsync_status quantizer_check_direct(const source *listed, wsync_error *error);

#endif

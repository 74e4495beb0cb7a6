/* The first pass over tensors that go through a ring as FP8. It finds their scales, by which the
 * packers then quantise. A block that shards cut gets the largest of the scales that its parts
 * would have alone. Work goes on the stream that the owner has given the runner. */
#ifndef PRODUCER_SEND_QUANTIZER_H
#define PRODUCER_SEND_QUANTIZER_H

#include "common/copy/plan_runner.h"
#include "producer/ranks/rank_update.h"
#include "producer/send/tensor_list.h"

/* Starts zeroed, but for its runner. */
typedef struct quantizer {
    plan_runner runner;
    memory_block memory[2]; /* of the tables */
    scale_tables tables;
    kept_plan plan;
    uint64_t planned_list;
    bool is_measured; /* the tables have the scales of this round's list */

    manifest cut;    /* the whole scales of each tensor of which some rank holds part of a block */
    uint64_t map_id; /* of the shard map that `cut` was found in */
    blob merged;     /* the payload of `cut` */
    memory_block mirror; /* pinned room for the GPU's table */
} quantizer;

/* Frees its memory; it can be used again. */
void quantizer_release(quantizer *self);

/* After the exchange of each round. If the list has its data, all ranks agree here on the scales of
 * cut blocks. Otherwise this checks that they will be able to as the tensors come. */
WSYNC_MUST_USE wsync_status quantizer_prepare(quantizer *self, const tensor_list *list,
                                              rank_update *ranks, const dtype_rules *rules,
                                              wsync_error *error);

/* Queues the pass over a list with data, unless that has been done in this round. */
WSYNC_MUST_USE wsync_status quantizer_measure_list(quantizer *self, const tensor_list *list,
                                                   wsync_error *error);
/* Raises the scales of one entry to fit a range of it. The range at its start clears them first. */
WSYNC_MUST_USE wsync_status quantizer_measure_range(quantizer *self, const tensor_list *list,
                                                    uint32_t entry, byte_range range,
                                                    wsync_error *error);

/* The entry's index in `cut`, or NO_TENSOR. */
uint32_t quantizer_find_cut(const quantizer *self, const tensor_list *list, uint32_t entry);
/* Collective, for entries `first` to `end`, which are all this rank's of one cut tensor. */
WSYNC_MUST_USE wsync_status quantizer_agree(quantizer *self, const tensor_list *list,
                                            uint32_t first, uint32_t end, rank_update *ranks,
                                            wsync_error *error);

/* Fails, with the reason, if a consumer that maps these tensors could not find the scales alone. */
WSYNC_MUST_USE wsync_status quantizer_check_mappable(const tensor_list *list, wsync_error *error);

#endif

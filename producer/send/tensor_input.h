/* Makes the tensors of an update readable for the packers, however they come: all in memory, one at
 * a time, or from a file. The event loop's lock is not held. */
#ifndef PRODUCER_SEND_TENSOR_INPUT_H
#define PRODUCER_SEND_TENSOR_INPUT_H

#include <stdatomic.h>

#include "producer/send/backlog.h"
#include "producer/send/chunk_loop.h"
#include "producer/send/duplicates.h"
#include "producer/send/quantizer.h"

/* Starts zeroed. */
typedef struct tensor_input {
    resources *own;
    const dtype_rules *rules;
    rank_update *ranks;
    chunk_loop *loop;

    plan_runner caller; /* it only waits for the caller's work on its stream */
    quantizer quantizer;
    duplicates duplicates;
    backlog backlog;
    pack_source source;
    atomic_bool awaits_ranks; /* for the progress thread, which then tells consumers to wait too */

    /* In the present round. */
    tensor_list *list;
    const tensor_file *file;
    wsync_stream stream;
    size_t views_taken;
    uint32_t newest_entry;  /* the first of the last view taken, */
    uint32_t entries_taken; /* and the one after its last */
} tensor_input;

void tensor_input_init(tensor_input *self, resources *own, const dtype_rules *rules,
                       rank_update *ranks, chunk_loop *loop);
/* Frees its memory; it can be used again. */
void tensor_input_release(tensor_input *self);

/* For each round. `file` may be NULL. */
void tensor_input_start(tensor_input *self, tensor_list *list, const tensor_file *file,
                        wsync_stream stream);
/* For a list with data: orders all reads of it after the caller's work on the stream. */
WSYNC_MUST_USE wsync_status tensor_input_follow_stream(tensor_input *self, bool is_mappable,
                                                       wsync_error *error);
/* Collective, after the exchange. For a list with data it also compares the ranks' duplicates. */
WSYNC_MUST_USE wsync_status tensor_input_prepare(tensor_input *self, bool compares,
                                                 wsync_error *error);

/* Checks the next tensor that is added, and borrows it until tensor_input_pack returns. */
WSYNC_MUST_USE wsync_status tensor_input_take(tensor_input *self, const wsync_view *view,
                                              wsync_stream stream, wsync_error *error);
/* After the offer: packs the tensor that was taken, or else the whole list. */
WSYNC_MUST_USE wsync_status tensor_input_pack(tensor_input *self, wsync_error *error);
/* Fails if fewer tensors were added than listed. */
WSYNC_MUST_USE wsync_status tensor_input_check_end(const tensor_input *self, wsync_error *error);
/* Collective, for several ranks that have added their tensors: returns once all have, and their
 * duplicates are equal. */
WSYNC_MUST_USE wsync_status tensor_input_await_ranks(tensor_input *self, wsync_error *error);
/* Lets consumers commit, and returns once each has its outcome. */
WSYNC_MUST_USE wsync_status tensor_input_finish(tensor_input *self, wsync_error *error);
/* Afterwards none of its work is queued. */
void tensor_input_stop(tensor_input *self);

#endif

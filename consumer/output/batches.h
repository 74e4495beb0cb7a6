/* The output that hands whole tensors to a loader, a batch at a time.
 *
 * A tensor is given memory when its first bytes are about to be read, and is handed over when it is
 * complete and its turn has come. A tied name gets its memory together with the first name of its
 * bytes, however much later its own turn is. */
#ifndef CONSUMER_OUTPUT_BATCHES_H
#define CONSUMER_OUTPUT_BATCHES_H

#include <weightsync/weightsync.h>

#include "consumer/output/output.h"
#include "consumer/output/scratch.h"
#include "consumer/output/target.h"

/* Where one use's tensor is. */
typedef struct tensor_place {
    char *data;
    const int64_t *strides;
    bool is_copied; /* otherwise the bytes are there anyway, or are copied there for another name */
} tensor_place;

/* How much of one source the wants with memory need. */
typedef struct source_limit {
    size_t pieces;
    uint64_t bytes;
} source_limit;

/* Starts zeroed. */
typedef struct batches {
    output base;
    const target *target;
    wsync_load_options options;
    wsync_batch batch; /* whenever the loop pauses */

    size_t placed;      /* wants that have memory */
    size_t complete;    /* wants that are whole once the sources have reached their limits */
    size_t handed;      /* uses that have been in a batch */
    size_t batch_end;   /* among the uses: that of the next batch */
    size_t next_tensor; /* where the last batch by size ended */

    tensor_place *places; /* for each use */
    source_limit *limits;
    wsync_view *views;
    size_t place_capacity, limit_capacity, view_capacity;
    scratch scratch;
} batches;

WSYNC_MUST_USE wsync_status batches_start(batches *self, const read_state *state,
                                          const target *selecting,
                                          const wsync_load_options *options, wsync_error *error);
/* Once the input is open. */
WSYNC_MUST_USE wsync_status batches_prepare(batches *self, wsync_error *error);
/* Before each later batch. */
WSYNC_MUST_USE wsync_status batches_set_options(batches *self, const wsync_load_options *options,
                                                wsync_error *error);

/* It can be used again. */
void batches_free_memory(batches *self);

#endif

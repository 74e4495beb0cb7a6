/* Where the bytes of an update go: into bound destinations, into batches for a loader, or through a
 * small window to a callback. The loop in transfer.c reads any input into any of them. */
#ifndef CONSUMER_OUTPUT_OUTPUT_H
#define CONSUMER_OUTPUT_OUTPUT_H

#include "consumer/input/input.h"

/* How far one source has been read. */
typedef struct read_position {
    input_chunk chunk; /* the last that came */
    uint64_t reached;  /* in its payload */
    bool holds_chunk;  /* that has not been released */
} read_position;

/* What the loop shows an output. */
typedef struct read_state {
    input *input;
    plan_runner *runner;
    want_list wants;
    read_position *positions; /* for each source */

    /* The runner's digests are first the output's own, and then one for each want. */
    bool has_digests;
    uint32_t own_digests;
    bool has_rings; /* otherwise no want has a digest */
    /* After the end. */
    bool lacks_digests; /* a source that has a ring sent none */
    bool is_all_rings;  /* so each want's digest covers all of it */
} read_state;

static inline uint32_t digest_of_want(const read_state *state, uint32_t wanted) {
    return state->own_digests + wanted;
}

/* What the loop does next. */
typedef struct read_step {
    bool pauses; /* it returns to the caller, who has a batch to take */
    /* Otherwise it reads this source, as far as `limit` or the end of a chunk. It first waits for
     * the next chunk if the last is used up. */
    size_t source;
    uint64_t limit;
    bool keeps_chunk; /* until the next step that reads, since a batch may lie in it */
} read_step;

typedef struct output output;

typedef struct output_ops {
    /* Adds the uses of the update's tensors from `first` on. They are the last unless more may
     * arrive. */
    wsync_status (*list_uses)(output *self, want_list *wants, uint32_t first, bool are_last,
                              wsync_error *error);
    /* Adds to the plan the copies of the part of a piece that is in `range`. In `copy`, the source
     * and the target are both the piece, and `target_digest` is for the bytes as they are received:
     * exactly one of the copies must add to it. */
    wsync_status (*place)(output *self, plan_copy copy, uint32_t wanted, byte_range range,
                          plan *into, wsync_error *error);
    /* Changes the step, which starts as "all of any source". NULL for an output that takes whole
     * chunks at fixed addresses, whose plans are then kept. */
    wsync_status (*choose_step)(output *self, read_step *step, wsync_error *error);
    /* For an output that asks for deltas: in place of copying the source's chunk. */
    wsync_status (*apply_delta)(output *self, size_t source, wsync_error *error);
} output_ops;

/* The first member of each kind of output, which fills it in for each update. */
struct output {
    const output_ops *ops;
    const read_state *state;
    input_needs needs;
    uint64_t generation; /* the same for as long as the same manifest gives the same uses */
    bool wants_digests;
    uint32_t own_digests;
};

#endif

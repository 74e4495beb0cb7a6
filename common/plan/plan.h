/* The copies of an update, cut into chunks, as tables that the copy kernel replays.
 *
 * The ring's side of a copy is addressed by its offset in the stream, and the slot's address is
 * added at launch. So a plan depends on the size of a chunk, but not on where the ring is. */
#ifndef COMMON_PLAN_PLAN_H
#define COMMON_PLAN_PLAN_H

#include "common/tensor/blocks.h"
#include "kernels/fp8.h"

/* Host tensors reach a ring on a GPU through pinned memory, this much at a time. */
#define PLAN_BOUNCE_BYTES (UINT64_C(8) << 20)

/* Part of an update's stream. Both ends fall between elements. */
typedef struct byte_range {
    uint64_t begin;
    uint64_t end;
} byte_range;

/* Of a source whose floats are quantised on the way, or that is the scales which this leaves. */
typedef struct plan_fp8 {
    uint64_t scales; /* of the blocks that the floats touch, row-major */
    fp8_pass pass;
    const wsync_view *weights; /* the floats, if the source is the scales; its shape is unused */
    region weights_cover;
} plan_fp8;

typedef struct plan_side {
    uint64_t address; /* of its first element */
    wsync_dtype dtype;
    const int64_t *strides; /* NULL for row-major */
    region covers;          /* of the whole tensor; with no dimensions, just what the entry does */
    plan_fp8 fp8;
} plan_side;

/* One entry's copy. The source covers all of the entry; what the target does not is left out.
 * Digests weigh each element by its position in the whole tensor, so those of shards add up. */
typedef struct plan_copy {
    const manifest *tensors;
    uint32_t tensor;
    wsync_device device; /* that runs it */
    plan_side source;
    plan_side target;
    bool store; /* false to compute digests only */
    uint32_t source_digest;
    uint32_t target_digest;
} plan_copy;

/* One launch. */
typedef struct plan_step {
    bool on_gpu;
    byte_range range; /* that a host step covers */
    copy_batch batch;
} plan_step;

/* Scales that a copy of weights leaves behind. Those of a tensor are copied right after its
 * weights, so a few of these spare them a second reading. */
#define PLAN_FUSED_MEMORY 8
typedef struct plan_fused {
    uint64_t scales;
    blocks made;
} plan_fused;

/* Starts zeroed. */
typedef struct plan {
    bool bounces; /* the ring is on a GPU */
    copy_table host_table;
    copy_table gpu_table;
    plan_step *steps; /* in each chunk, the host's and then at most one for the GPU */
    size_t step_count;
    size_t step_capacity;
    size_t *chunk_ends; /* in `steps` */
    size_t chunk_count;
    size_t chunk_capacity;
    byte_range open_range; /* of the host step being built; empty if there is none */
    plan_fused fused[PLAN_FUSED_MEMORY];
    size_t fused_count;
} plan;

static inline plan_side plan_side_of_view(const wsync_view *view) {
    return (plan_side){
        (uintptr_t)view->data, view->dtype, view->strides, region_of_view(view), {0}};
}

static inline plan_side plan_side_of_payload(const manifest_entry *entry) {
    return (plan_side){entry->offset, entry->dtype, NULL, {0}, {0}};
}

static inline byte_range payload_range_of(const manifest_entry *entry) {
    return (byte_range){entry->offset, entry->offset + entry->bytes};
}

/* Empty if they do not meet. */
static inline byte_range byte_range_overlap(byte_range a, byte_range b) {
    uint64_t begin = LARGER(a.begin, b.begin);
    return (byte_range){begin, LARGER(begin, SMALLER(a.end, b.end))};
}

/* Empties the plan and keeps its memory. */
void plan_reset(plan *self, bool bounces);

/* Adds to the open chunk whatever part of the tensor lies in `range`. */
WSYNC_MUST_USE wsync_status plan_add(plan *self, const plan_copy *copy, byte_range range,
                                     wsync_error *error);

/* Ends the open chunk. */
WSYNC_MUST_USE wsync_status plan_cut(plan *self, wsync_error *error);

/* Calls `visit` for every name whose bytes meet `range`, tied ones too. Ranges must come in order,
 * with a *cursor that starts at 0. */
typedef wsync_status (*plan_visitor)(void *context, uint32_t tensor, byte_range range,
                                     wsync_error *error);
WSYNC_MUST_USE wsync_status plan_visit(const manifest *tensors, size_t *cursor, byte_range range,
                                       plan_visitor visit, void *context, wsync_error *error);

void plan_destroy(plan *self);

#endif

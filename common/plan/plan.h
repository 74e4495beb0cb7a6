/* The copies of an update, cut into chunks, as tables that the copy kernel replays.
 *
 * The ring's side of a copy is addressed by its offset in the payload, and the slot's address is
 * added at launch. So a plan depends on the size of a chunk, but not on where the ring is. */
#ifndef COMMON_PLAN_PLAN_H
#define COMMON_PLAN_PLAN_H

#include "common/plan/plan_fp8.h"
#include "common/plan/plan_shifts.h"

/* Host tensors reach a ring on a GPU through a pinned bounce buffer, this much at a time. */
#define PLAN_BOUNCE_BYTES (UINT64_C(8) << 20)

/* Part of an update's payload. Both ends fall between elements. */
typedef struct byte_range {
    uint64_t begin;
    uint64_t end;
} byte_range;

/* One launch. */
typedef struct plan_step {
    bool on_gpu;
    byte_range range; /* that a host step covers */
    copy_batch batch;
} plan_step;

/* Starts zeroed. */
typedef struct plan {
    bool bounces; /* the ring is on a GPU; see PLAN_BOUNCE_BYTES */
    copy_table host_table;
    copy_table gpu_table;
    plan_step *steps; /* in each chunk, the host's and then at most one for the GPU */
    size_t step_count;
    size_t step_capacity;
    size_t *chunk_ends; /* in `steps` */
    size_t chunk_count;
    size_t chunk_capacity;
    byte_range open_range; /* of the host step being built; empty if there is none */
    plan_fused_scales fused;
    plan_shifts shifts;
} plan;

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

/* After the last chunk, if any copy had several offsets. */
WSYNC_MUST_USE wsync_status plan_finish(plan *self, wsync_error *error);

/* Calls `visit` for every name whose bytes meet `range`, tied ones too. Ranges must come in order,
 * with a *cursor that starts at 0. */
typedef wsync_status (*plan_visitor)(void *context, uint32_t tensor, byte_range range,
                                     wsync_error *error);
WSYNC_MUST_USE wsync_status plan_visit(const manifest *tensors, size_t *cursor, byte_range range,
                                       plan_visitor visit, void *context, wsync_error *error);

void plan_destroy(plan *self);

#endif

/* One copy that is to be planned: which tensor, from where and to where. */
#ifndef COMMON_PLAN_PLAN_COPY_H
#define COMMON_PLAN_PLAN_COPY_H

#include "common/tensor/manifest.h"
#include "kernels/fp8.h"

/* For a source of floats that are quantised as they are copied, or of the scales that result. */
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
    region covers;          /* in the whole tensor; 0 dimensions mean the same as the entry */
    plan_fp8 fp8;
} plan_side;

/* Where an entry lies in its whole tensor, in place of what its manifest says. With several
 * offsets, a kept plan can be replayed for any one of them; the source must then be the payload,
 * and the target must cover the entry at each. */
typedef struct plan_offsets {
    const int64_t *all; /* `count` offsets in a row; NULL for the manifest's */
    uint32_t count;     /* the same for all copies of a plan */
    uint32_t number;    /* a small one, which is equal exactly if `all` is */
} plan_offsets;

/* The copy of one manifest entry. The source covers all of the entry, and whatever the target does
 * not cover is skipped. Digests weigh each element by its position in the whole tensor, so the
 * digests of shards add up. */
typedef struct plan_copy {
    const manifest *tensors;
    uint32_t tensor;
    wsync_device device; /* that runs it */
    plan_side source;
    plan_side target;
    bool store; /* false to compute digests only */
    uint32_t source_digest;
    uint32_t target_digest;
    plan_offsets offsets;
} plan_copy;

/* Where its entry lies in the whole tensor, at the first offset. */
static inline region plan_copy_region(const plan_copy *copy) {
    region part = manifest_region(copy->tensors, copy->tensor);
    part.offset = copy->offsets.all != NULL ? copy->offsets.all : part.offset;
    return part;
}

static inline plan_side plan_side_of_view(const wsync_view *view) {
    return (plan_side){
        (uintptr_t)view->data, view->dtype, view->strides, region_of_view(view), {0}};
}

static inline plan_side plan_side_of_payload(const manifest_entry *entry) {
    return (plan_side){entry->offset, entry->dtype, NULL, {0}, {0}};
}

#endif

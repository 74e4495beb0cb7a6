/* The part of planning that is for quantised entries and their scales. Only plan.c calls it. */
#ifndef COMMON_PLAN_PLAN_FP8_H
#define COMMON_PLAN_PLAN_FP8_H

#include "common/plan/plan_copy.h"
#include "common/tensor/blocks.h"

#define PLAN_FUSED_MEMORY 8

/* The scales that the last few copies of weights compute on the way. A tensor's scales are copied
 * right after its weights, and if they are listed here the weights need not be read again. Starts
 * zeroed. */
typedef struct plan_fused_scales {
    struct {
        uint64_t scales;
        blocks made;
    } recent[PLAN_FUSED_MEMORY];
    size_t count;
} plan_fused_scales;

static inline bool plan_quantizes(const plan_copy *copy) {
    return blocks_are_made(copy->source.dtype, copy->tensors->entries[copy->tensor].dtype);
}

copy_type plan_float_type(wsync_dtype dtype);

/* `values` begins at index `first` of the copy's entry. False if memory runs out. */
bool plan_fp8_add_box(copy_table *table, const plan_copy *copy, const copy_box *values,
                      const int64_t *first);

/* Call this before adding the boxes of a copy whose source has FP8_FUSED. For a copy of weights, it
 * notes which scales the copy will compute, if `is_whole` says that all of the entry is being
 * added. For a copy of scales, it adds boxes that compute them, unless a noted copy does. False if
 * memory runs out. */
bool plan_fp8_fuse(plan_fused_scales *self, copy_table *table, const plan_copy *copy,
                   bool is_whole);

#endif

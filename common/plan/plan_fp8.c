#include "common/plan/plan_fp8.h"

#include "common/tensor/view.h"

copy_type plan_float_type(wsync_dtype dtype) {
    return dtype == WSYNC_FLOAT32    ? COPY_FLOAT32
           : dtype == WSYNC_BFLOAT16 ? COPY_BFLOAT16
                                     : COPY_FLOAT16;
}

static int64_t block_side(int axis, int ndim) {
    return axis >= ndim - 2 ? FP8_BLOCK : 1;
}

/* To the kernel, the tensor begins with the first block that the source touches, and ends where the
 * source does. `first` is the index of the box's first element in the whole tensor. */
static void locate(fp8_box *box, region held, const int64_t *first) {
    for (int axis = 0; axis < held.ndim; axis++) {
        int64_t start = held.offset[axis] - held.offset[axis] % block_side(axis, held.ndim);
        box->tensor_shape[axis] = held.offset[axis] + held.shape[axis] - start;
        box->corner[axis] = first[axis] - start;
    }
}

bool plan_fp8_add_box(copy_table *table, const plan_copy *copy, const copy_box *values,
                      const int64_t *first) {
    const plan_side *source = &copy->source;
    region entry = plan_copy_region(copy);
    int64_t in_whole[WSYNC_MAX_DIMS] = {0};
    for (int axis = 0; axis < entry.ndim; axis++) {
        in_whole[axis] = entry.offset[axis] + first[axis];
    }
    fp8_box box = {.values = *values, .pass = source->fp8.pass, .scales = source->fp8.scales};
    locate(&box, source->covers.ndim > 0 ? source->covers : entry, in_whole);
    return fp8_table_add(table, &box);
}

/* The part of the entry that the target covers. */
static blocks part_copied(const plan_copy *copy) {
    region entry = plan_copy_region(copy);
    region target = copy->target.covers.ndim > 0 ? copy->target.covers : entry;
    blocks part = {.ndim = entry.ndim};
    for (int axis = 0; axis < entry.ndim; axis++) {
        int64_t end = SMALLER(entry.offset[axis] + entry.shape[axis],
                              target.offset[axis] + target.shape[axis]);
        part.offset[axis] = LARGER(entry.offset[axis], target.offset[axis]);
        part.shape[axis] = LARGER(end - part.offset[axis], 0);
    }
    return part;
}

/* A box that reads the blocks, and writes nothing but their scales. */
static bool add_scales(copy_table *table, const plan_fp8 *from, const blocks *needed) {
    const wsync_view *weights = from->weights;
    region held = from->weights_cover;
    fp8_box box = {.values = {.source = (uintptr_t)weights->data,
                              .source_type = plan_float_type(weights->dtype),
                              .target_type = COPY_BITS8,
                              .source_digest = COPY_NO_DIGEST,
                              .target_digest = COPY_NO_DIGEST,
                              .ndim = held.ndim},
                   .pass = FP8_FUSED,
                   .scales = from->scales};
    int64_t first[WSYNC_MAX_DIMS] = {0};
    int64_t row_major = 1;
    for (int axis = held.ndim - 1; axis >= 0; row_major *= held.shape[axis--]) {
        int64_t side = block_side(axis, held.ndim);
        int64_t stride = weights->strides != NULL ? weights->strides[axis] : row_major;
        first[axis] = needed->offset[axis] * side;
        int64_t skipped = first[axis] - held.offset[axis];
        box.values.shape[axis] = SMALLER(needed->shape[axis] * side, held.shape[axis] - skipped);
        box.values.source_strides[axis] = stride;
        box.values.source +=
            (uint64_t)skipped * (uint64_t)stride * (wsync_dtype_bits(weights->dtype) / 8);
    }
    locate(&box, held, first);
    return fp8_table_add(table, &box);
}

bool plan_fp8_fuse(plan_fused_scales *self, copy_table *table, const plan_copy *copy,
                   bool is_whole) {
    const plan_fp8 *from = &copy->source.fp8;
    blocks part = part_copied(copy);
    if (from->weights == NULL) {
        if (is_whole) {
            size_t at = self->count++ % PLAN_FUSED_MEMORY;
            self->recent[at].scales = from->scales;
            self->recent[at].made = blocks_touched(blocks_region(&part));
        }
        return true;
    }
    for (size_t i = 0; i < SMALLER(self->count, PLAN_FUSED_MEMORY); i++) {
        if (self->recent[i].scales == from->scales &&
            region_contains(blocks_region(&self->recent[i].made), blocks_region(&part))) {
            return true;
        }
    }
    return blocks_count(&part) == 0 || add_scales(table, from, &part);
}

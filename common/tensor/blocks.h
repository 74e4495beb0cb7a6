/* Where the scales of a tensor that is quantised in blocks lie; see kernels/fp8.h. In a manifest,
 * each such entry is followed by that of its scales. Regions have at least two dimensions. */
#ifndef COMMON_TENSOR_BLOCKS_H
#define COMMON_TENSOR_BLOCKS_H

#include "common/tensor/manifest.h"

#define SCALES_SUFFIX "_scale_inv"

/* A region of a table of scales. */
typedef struct blocks {
    int ndim;
    int64_t offset[WSYNC_MAX_DIMS];
    int64_t shape[WSYNC_MAX_DIMS];
} blocks;

static inline region blocks_region(const blocks *self) {
    return (region){self->ndim, self->offset, self->shape};
}

/* Whether a tensor with the dtype `held` is quantised when it is sent as `sent`. */
static inline bool blocks_are_made(wsync_dtype held, wsync_dtype sent) {
    return sent == WSYNC_FLOAT8_E4M3FN && held != sent;
}

/* The blocks that have an element in `part`. */
blocks blocks_touched(region part);
/* The blocks whose first element is in `part`. If parts cover a tensor without overlap, each block
 * is so owned by exactly one of them. */
blocks blocks_owned(region part);
blocks blocks_of_shape(int ndim, const int64_t *shape);

uint64_t blocks_count(const blocks *self);

/* Whether the part has some elements of a block, but not all. */
bool blocks_are_cut(region part, const int64_t *whole_shape);

#endif

/* The types of fp8.h, which its kernels share. */
#ifndef KERNELS_FP8_TYPES_H
#define KERNELS_FP8_TYPES_H

#include "kernels/copy_types.h"

#define FP8_BLOCK 128

typedef enum fp8_pass {
    FP8_MEASURE, /* raises scales, which start as zeros, to fit the box; writes no values */
    FP8_ENCODE,  /* writes values by the scales that an earlier batch has left */
    /* Writes the box's values and the scales of the blocks that it touches, in one pass. It reads
     * the whole of those blocks, so the source must hold them, also where they leave the box. */
    FP8_FUSED
} fp8_pass;

typedef struct fp8_box {
    /* At least two dimensions, from a float type to COPY_BITS8, with no source digest. */
    copy_box values;
    fp8_pass pass;
    int64_t tensor_shape[COPY_MAX_DIMS]; /* of the tensor that the blocks are cut from */
    int64_t corner[COPY_MAX_DIMS];       /* the index there of the box's first element */
    uint64_t scales; /* all of that tensor's, row-major; the launch's source base is added */
} fp8_box;

/* How many blocks cover one of the last two dimensions. */
static inline int64_t fp8_blocks(int64_t extent) {
    return extent / FP8_BLOCK + (extent % FP8_BLOCK != 0);
}

#endif

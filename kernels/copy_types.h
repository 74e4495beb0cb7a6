/* The types of copy.h, which its kernels share. */
#ifndef KERNELS_COPY_TYPES_H
#define KERNELS_COPY_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COPY_MAX_DIMS 16
#define COPY_MOST_THREADS 64
#define COPY_NO_DIGEST UINT32_MAX

/* The two types of a box are equal, or both floats. Only a change of type looks at the bits. */
typedef enum copy_type {
    COPY_BITS8,
    COPY_BITS16,
    COPY_BITS32,
    COPY_BITS64,
    COPY_FLOAT32,
    COPY_BFLOAT16,
    COPY_FLOAT16
} copy_type;

/* Only the first `ndim` items of each array are read. Strides count elements and may be negative,
 * or zero in the source. Addresses are multiples of the element's size. */
typedef struct copy_box {
    uint64_t source; /* of the first element; the launch's base is added, modulo 2^64 */
    uint64_t target;
    copy_type source_type;
    copy_type target_type;
    bool store;             /* false to compute digests only; the target is then ignored */
    uint32_t source_digest; /* the launch's digest that values read are added to */
    uint32_t target_digest; /* the same for values after the cast; either may be COPY_NO_DIGEST */
    uint64_t position;      /* of the first element in the whole row-major tensor */
    uint32_t shift;         /* 1 + the launch's shift that moves it, or 0 for none */
    int ndim;               /* 0 for one element */
    int64_t shape[COPY_MAX_DIMS];
    int64_t source_strides[COPY_MAX_DIMS];
    int64_t target_strides[COPY_MAX_DIMS];
    int64_t position_strides[COPY_MAX_DIMS];
} copy_box;

/* What a launch adds to a box, modulo 2^64, so that one table can fill many parts of a tensor. */
typedef struct copy_shift {
    uint64_t target;   /* bytes */
    uint64_t position; /* elements */
} copy_shift;

/* Starts zeroed. `bytes` holds no pointer into itself, so a copy of it on a GPU works there. */
typedef struct copy_table {
    void *bytes;
    size_t size;
    size_t capacity;
    size_t batch_start; /* where the open batch begins in `bytes` */
    uint64_t batch_tiles;
    void *fp8_bytes; /* the open batch's FP8 boxes, which join `bytes` when it is cut */
    size_t fp8_size;
    size_t fp8_capacity;
    uint64_t fp8_tiles;
    size_t shift_start; /* where the shifts begin in `bytes` */
} copy_table;

typedef struct copy_batch {
    size_t start; /* in the table's bytes */
    size_t size;
    uint64_t tiles;  /* 0 if there is nothing to do */
    size_t fp8_size; /* the part of those two that is FP8 boxes (see fp8.h), at the end */
    uint64_t fp8_tiles;
} copy_batch;

typedef struct copy_launch {
    const copy_table *table;
    /* The GPU's copy of table->bytes. If NULL, the batch travels in the launch's arguments, which
     * suits a few boxes: the table may then be changed as soon as the launch is queued. */
    const void *uploaded;
    copy_batch batch;
    uint64_t source_base; /* multiples of 16 */
    uint64_t target_base;
    uint64_t *digests; /* in the memory of the device that runs; NULL skips all digests */
    /* Where its first shift is in the table's bytes. On a GPU, shifts need `uploaded`. */
    size_t shift_start;
} copy_launch;

#endif

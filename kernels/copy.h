/* The table-driven copy: gather, scatter, strides, cast and digest in one pass, on a GPU or the CPU
 * with identical results.
 *
 * Boxes are added to a table, which is cut into batches; one batch is one launch. Boxes of a batch
 * run in no particular order.
 *
 * The digest of a tensor is the sum, modulo 2^64, of one term for each element, which depends only
 * on the element's bits and its position. Any way of cutting a tensor gives the same sum. */
#ifndef KERNELS_COPY_H
#define KERNELS_COPY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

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
    int ndim;               /* 0 for one element */
    int64_t shape[COPY_MAX_DIMS];
    int64_t source_strides[COPY_MAX_DIMS];
    int64_t target_strides[COPY_MAX_DIMS];
    int64_t position_strides[COPY_MAX_DIMS];
} copy_box;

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
} copy_launch;

/* Adds a box to the open batch. False if memory runs out. */
bool copy_table_add(copy_table *table, const copy_box *box);
/* Ends the open batch. */
copy_batch copy_table_cut(copy_table *table);
/* Empties the table and keeps its memory. */
void copy_table_clear(copy_table *table);
void copy_table_destroy(copy_table *table);

/* Threads that help with large batches. They start on first need, with all signals blocked. */
typedef struct copy_pool copy_pool;
/* `threads` counts the caller's; 0 chooses from the cores that the process may use. NULL if memory
 * runs out. One thread at a time may use a pool. */
copy_pool *copy_pool_create(unsigned threads);
/* Says whether the other end copies with a GPU or on another host. If so, this pool may use more of
 * the cores. */
void copy_pool_set_alone(copy_pool *pool, bool alone);
void copy_pool_destroy(copy_pool *pool);
/* Calls `work` on this thread, and on any helpers that wake in time; the calls must share the job
 * out among themselves. Each has its own `worker` below COPY_MOST_THREADS. `pool` may be NULL. */
void copy_pool_share(copy_pool *pool, void (*work)(void *context, unsigned worker), void *context);

/* Complete, and visible to other processes, on return. `pool` may be NULL. */
void copy_on_cpu(const copy_launch *launch, copy_pool *pool);

/* Loads the kernels on the current device, and gives a cudaError_t. Otherwise the first launch
 * does, and may wait for all the device's work, which never ends if that work is waiting for this
 * process. */
int copy_load_on_cuda(void);

/* Queues the batch on `stream` of the current device, and gives a cudaError_t. */
int copy_on_cuda(const copy_launch *launch, void *stream);

#ifdef __cplusplus
}
#endif
#endif

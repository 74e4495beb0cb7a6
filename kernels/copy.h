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

#include "kernels/copy_types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Adds a box to the open batch. False if memory runs out. */
bool copy_table_add(copy_table *table, const copy_box *box);
/* Ends the open batch. */
copy_batch copy_table_cut(copy_table *table);
/* After the last batch: adds the shifts that boxes name, from `shift_start` on. False if memory
 * runs out. */
bool copy_table_add_shifts(copy_table *table, const copy_shift *shifts, size_t count);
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

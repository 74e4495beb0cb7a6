/* Finding the words in which a chunk differs from its base, and applying such changes to tensors,
 * on a GPU or the CPU with identical results.
 *
 * A chunk is a list of runs, one for each tensor in it, and each run is cut into tiles. Every tile
 * has a count, and its changes lie at the tile's own offset in a buffer of the chunk's size: first
 * `count` differences (new minus old, modulo the word), then as many 16-bit positions, rising. If
 * they would not be smaller than the tile, its count is DELTA_DENSE and its new bytes lie there. So
 * no tile depends on another, and only what changed is ever touched in that buffer. */
#ifndef KERNELS_DELTA_H
#define KERNELS_DELTA_H

#include "kernels/copy.h"
#include "kernels/delta_types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Complete on return. `pool` may be NULL. */
void delta_find_on_cpu(const delta_search *search, copy_pool *pool);
void delta_apply_on_cpu(const delta_application *delta, copy_pool *pool);

/* As copy_load_on_cuda and copy_on_cuda. The runs or targets may be changed once they return. */
int delta_load_on_cuda(void);
int delta_find_on_cuda(const delta_search *search, void *stream);
int delta_apply_on_cuda(const delta_application *delta, void *stream);

#ifdef __cplusplus
}
#endif
#endif

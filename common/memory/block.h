/* One allocation for the library's own copies of tensors, on the host or on a GPU. A forked child
 * does not get it. */
#ifndef COMMON_MEMORY_BLOCK_H
#define COMMON_MEMORY_BLOCK_H

#include "common/memory/page_range.h"

/* Starts zeroed. */
typedef struct memory_block {
    wsync_device device;
    char *data;
    uint64_t size; /* whole pages */
    wsync_device pinned_for;
    char *mapped;    /* where that GPU's kernels reach host memory, once it is pinned */
    page_range page; /* that holds it, if any does */
} memory_block;

/* The block must be empty, and `size` above 0. */
WSYNC_MUST_USE wsync_status block_allocate(memory_block *self, wsync_device device, uint64_t size,
                                           wsync_error *error);
/* The same, but on a GPU it is a page where possible, which other processes can map read-only. */
WSYNC_MUST_USE wsync_status block_allocate_for_readers(memory_block *self, wsync_device device,
                                                       uint64_t size, wsync_error *error);
/* Pins host memory, so that the GPU's copies to and from it never block. It costs nothing the
 * second time. */
WSYNC_MUST_USE wsync_status block_pin(memory_block *self, wsync_device gpu, wsync_error *error);
/* Both of those, unless the block has memory already. */
WSYNC_MUST_USE wsync_status block_allocate_pinned(memory_block *self, wsync_device gpu,
                                                  uint64_t size, wsync_error *error);
/* Freeing a GPU's memory waits for the work that uses it. Leaves the block zeroed. */
void block_free(memory_block *self);

#endif

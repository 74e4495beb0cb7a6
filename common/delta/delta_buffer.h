/* Host memory for a chunk's changes, which a GPU's kernels can reach too. */
#ifndef COMMON_DELTA_DELTA_BUFFER_H
#define COMMON_DELTA_DELTA_BUFFER_H

#include "common/memory/block.h"

/* Starts zeroed. */
typedef struct delta_buffer {
    wsync_device gpu;
    uint64_t tiles;
    uint64_t bytes;
    delta_changes on_host;
    delta_changes on_gpu;
    memory_block memory;
} delta_buffer;

/* Makes room for so many counts and bytes. `gpu` may be WSYNC_CPU. No work may still use it. */
WSYNC_MUST_USE wsync_status delta_buffer_reserve(delta_buffer *self, wsync_device gpu,
                                                 uint64_t tiles, uint64_t bytes,
                                                 wsync_error *error);
void delta_buffer_destroy(delta_buffer *self);

#endif

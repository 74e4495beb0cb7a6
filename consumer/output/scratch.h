/* The memory behind borrowed tensors that cannot be read where they arrive. Blocks are reused from
 * batch to batch and from update to update. */
#ifndef CONSUMER_OUTPUT_SCRATCH_H
#define CONSUMER_OUTPUT_SCRATCH_H

#include "common/memory/block.h"

typedef struct scratch_block {
    memory_block memory;
    size_t held_until; /* free once this many tensors have been handed over and given back */
} scratch_block;

/* Starts zeroed. */
typedef struct scratch {
    wsync_device device;
    scratch_block *blocks;
    size_t count;
    size_t capacity;
} scratch;

/* Frees every block for a new update. The device must have finished with them. */
void scratch_start(scratch *self, wsync_device device);

/* Lends `size` bytes until `held_until`. `returned` is how many tensors have been given back; work
 * that still reads their blocks must be on the stream that will write this one. */
WSYNC_MUST_USE wsync_status scratch_take(scratch *self, uint64_t size, size_t returned,
                                         size_t held_until, char **memory, wsync_error *error);

void scratch_destroy(scratch *self);

#endif

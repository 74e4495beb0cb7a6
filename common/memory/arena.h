/* Memory on one device for a copy of many tensors. It is handed out in order from a few large
 * blocks, so that the same tensors get the same addresses after a rewind. */
#ifndef COMMON_MEMORY_ARENA_H
#define COMMON_MEMORY_ARENA_H

#include "common/memory/block.h"

#define ARENA_ALIGNMENT 256

/* Starts zeroed. */
typedef struct arena {
    wsync_device device;
    memory_block *blocks;
    size_t count;
    size_t capacity;
    size_t used;     /* blocks that have been taken from since the rewind, */
    uint64_t filled; /* and how much of the last */
    uint64_t taken;
    uint64_t changes; /* rises whenever a block comes or goes */
} arena;

/* Takes from the start again. Memory on another device is freed. */
void arena_rewind(arena *self, wsync_device device);
/* After a rewind: makes it one block, which `size` bytes about fill. */
WSYNC_MUST_USE wsync_status arena_reserve(arena *self, uint64_t size, wsync_error *error);
/* Takes `size`, rounded up to the alignment. */
WSYNC_MUST_USE wsync_status arena_take(arena *self, uint64_t size, char **memory,
                                       wsync_error *error);
/* Frees the blocks that nothing has been taken from. */
void arena_trim(arena *self);

/* For host memory. Blocks that are pinned already cost nothing. */
WSYNC_MUST_USE wsync_status arena_pin(arena *self, wsync_device gpu, wsync_error *error);
/* The address at which kernels reach pinned `memory`. */
char *arena_mapped(const arena *self, const char *memory);

/* It can be used again. */
void arena_release(arena *self);

#endif

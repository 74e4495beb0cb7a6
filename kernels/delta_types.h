/* The types and arithmetic of delta.h, which its kernels share. */
#ifndef KERNELS_DELTA_TYPES_H
#define KERNELS_DELTA_TYPES_H

#include "kernels/copy_records.h"

#define DELTA_TILE_BYTES 32768
#define DELTA_DENSE 0xFFFF

typedef struct delta_run {
    uint64_t offset; /* in the chunk; a multiple of 16 */
    uint64_t bytes;  /* a multiple of `width`, and not 0 */
    uint64_t first_tile;
    uint32_t width; /* of a word: 1, 2, 4 or 8 bytes */
} delta_run;

/* Both are addresses for the device that runs. Here and below, a buffer of a chunk's size starts
 * and ends at a multiple of 16. */
typedef struct delta_changes {
    uint16_t *counts;
    char *bytes;
} delta_changes;

/* Leaves the runs of `base` equal to those of `fresh`. */
typedef struct delta_search {
    const delta_run *runs; /* on the host; their tiles are numbered from 0, in order */
    size_t run_count;
    const char *fresh;
    char *base;
    delta_changes found;
} delta_search;

/* Where a run's words lie: word i is element `first + i`, in row-major order, of a strided
 * block. */
typedef struct delta_target {
    delta_run run;
    uint64_t address; /* of the block's first element; a multiple of the width */
    uint64_t first;
    int ndim; /* 0 if the block is dense */
    int64_t shape[COPY_MAX_DIMS];
    int64_t strides[COPY_MAX_DIMS]; /* in words */
} delta_target;

/* No two targets may share an address. The changes are trusted: positions lie within their tile. */
typedef struct delta_application {
    const delta_target *targets; /* on the host */
    size_t target_count;
    delta_changes changes;
} delta_application;

COPY_INLINE uint64_t delta_run_tiles(const delta_run *run) {
    return (run->bytes + DELTA_TILE_BYTES - 1) / DELTA_TILE_BYTES;
}

/* `tile` counts from the start of the run. */
COPY_INLINE uint32_t delta_tile_bytes(const delta_run *run, uint64_t tile) {
    return (uint32_t)copy_min(DELTA_TILE_BYTES, run->bytes - tile * DELTA_TILE_BYTES);
}

/* The most changes that a tile lists. */
COPY_INLINE uint32_t delta_most_changes(uint32_t bytes, uint32_t width) {
    return (bytes - 1) / (width + 2);
}

/* Where a tile's positions begin. */
COPY_INLINE uint32_t delta_positions_at(uint32_t count, uint32_t width) {
    return (count * width + 1) & ~1U;
}

/* The run that holds a tile. */
COPY_INLINE size_t delta_find_run(const delta_run *runs, size_t count, uint64_t tile) {
    size_t low = 0;
    while (count - low > 1) {
        size_t middle = low + (count - low) / 2;
        if (runs[middle].first_tile <= tile) {
            low = middle;
        } else {
            count = middle;
        }
    }
    return low;
}

/* The address of a run's word. */
COPY_INLINE uint64_t delta_address(const delta_target *target, uint64_t word) {
    uint64_t rest = target->first + word;
    uint64_t words = target->ndim == 0 ? rest : 0;
    for (int axis = target->ndim - 1; axis >= 0; axis--) {
        words +=
            copy_divide(&rest, (uint64_t)target->shape[axis]) * (uint64_t)target->strides[axis];
    }
    return target->address + words * target->run.width;
}

#endif

/* What the walks over plain tiles and over FP8 tiles share. */
#ifndef KERNELS_CPU_TILES_H
#define KERNELS_CPU_TILES_H

#include "kernels/copy_types.h"

static inline char *pointer_to(uint64_t address) {
    return (char *)(uintptr_t)address;
}

/* The first record of the tile's box. Records of either kind begin with their box's `tile_end`. */
static inline const void *find_box(const copy_launch *launch, size_t record_size, uint64_t tile) {
    const char *records = (const char *)launch->table->bytes + launch->batch.start;
    size_t low = 0;
    size_t high = launch->batch.size / record_size;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (*(const uint64_t *)(records + middle * record_size) > tile) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return records + low * record_size;
}

#endif

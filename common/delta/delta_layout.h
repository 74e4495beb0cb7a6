/* Which tensors a chunk holds, as the runs and tiles that the delta kernels work on. */
#ifndef COMMON_DELTA_DELTA_LAYOUT_H
#define COMMON_DELTA_DELTA_LAYOUT_H

#include "common/plan/plan.h"
#include "common/tensor/dtype.h"
#include "kernels/delta.h"

/* How a chunk is cut into runs and tiles. Both ends derive it from the manifest. Starts zeroed. */
typedef struct delta_layout {
    delta_run *runs;
    uint32_t *entries; /* the manifest entry of each run */
    size_t count;
    size_t run_capacity;
    size_t entry_capacity;
    uint64_t tiles;
} delta_layout;

/* Chunks must come in order, with a *cursor that starts at 0, but any may be left out. */
WSYNC_MUST_USE wsync_status delta_layout_build(delta_layout *self, const manifest *payload,
                                               size_t *cursor, byte_range chunk,
                                               wsync_error *error);
void delta_layout_destroy(delta_layout *self);

/* A place in a walk over a layout's tiles. */
typedef struct delta_tile {
    const delta_run *run;
    uint64_t number;
    uint64_t offset; /* in the chunk */
    uint32_t bytes;
    uint32_t width;
} delta_tile;

/* delta_tile_at searches, and delta_tile_after steps to the next tile. Past the last tile, both
 * give a tile of no bytes. */
delta_tile delta_tile_at(const delta_layout *layout, uint64_t number);
delta_tile delta_tile_after(const delta_layout *layout, delta_tile tile);

#endif

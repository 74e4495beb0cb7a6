/* A patch: the changes of one chunk as they travel. docs/deltas.md gives the format. */
#ifndef COMMON_DELTA_DELTA_H
#define COMMON_DELTA_DELTA_H

#include "common/plan/plan.h"
#include "common/tensor/dtype.h"
#include "kernels/delta.h"

/* How a chunk is cut into runs and tiles. Both ends derive it from the manifest. Starts zeroed. */
typedef struct delta_layout {
    delta_run *runs;
    uint32_t *entries; /* that each run is a part of */
    size_t count;
    size_t run_capacity;
    size_t entry_capacity;
    uint64_t tiles;
} delta_layout;

/* Chunks must come in order, with a *cursor that starts at 0, but any may be left out. */
WSYNC_MUST_USE wsync_status delta_layout_build(delta_layout *self, const manifest *stream,
                                               size_t *cursor, byte_range chunk,
                                               wsync_error *error);
void delta_layout_destroy(delta_layout *self);

/* The working memory of encoding or decoding. Starts zeroed. One thread at a time. */
typedef struct delta_codec {
    struct delta_block *blocks;
    size_t block_count;
    size_t block_capacity;
    struct delta_worker *workers[COPY_MOST_THREADS];
} delta_codec;

/* Sets *size to 0 if the patch would take more than `room` bytes. `pool` may be NULL. */
WSYNC_MUST_USE wsync_status delta_encode(delta_codec *self, const delta_layout *layout,
                                         delta_changes changes, copy_pool *pool, char *patch,
                                         uint64_t room, uint64_t *size, wsync_error *error);

/* The patch is not trusted: a damaged one is WSYNC_ERR_CORRUPT. It writes only within the layout's
 * counts and runs, and after a success every position lies within its tile. */
WSYNC_MUST_USE wsync_status delta_decode(delta_codec *self, const delta_layout *layout, span patch,
                                         copy_pool *pool, delta_changes changes,
                                         wsync_error *error);

void delta_codec_destroy(delta_codec *self);

#endif

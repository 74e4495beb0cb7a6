/* A patch: the changes of one chunk as they travel. docs/deltas.md gives the format. */
#ifndef COMMON_DELTA_PATCH_H
#define COMMON_DELTA_PATCH_H

#include "common/plan/plan.h"
#include "common/tensor/dtype.h"
#include "kernels/delta.h"

/* How a chunk is cut into runs and tiles. Both ends derive it from the manifest. Starts zeroed. */
typedef struct patch_layout {
    delta_run *runs;
    uint32_t *entries; /* that each run is a part of */
    size_t count;
    size_t run_capacity;
    size_t entry_capacity;
    uint64_t tiles;
} patch_layout;

/* Chunks must come in order, with a *cursor that starts at 0, but any may be left out. */
WSYNC_MUST_USE wsync_status patch_layout_build(patch_layout *self, const manifest *stream,
                                               size_t *cursor, stream_range chunk,
                                               wsync_error *error);
void patch_layout_destroy(patch_layout *self);

/* The working memory of encoding or decoding. Starts zeroed. One thread at a time. */
typedef struct patch_codec {
    struct patch_block *blocks;
    size_t block_count;
    size_t block_capacity;
    struct patch_worker *workers[COPY_MOST_THREADS];
} patch_codec;

/* Sets *size to 0 if the patch would take more than `room` bytes. `pool` may be NULL. */
WSYNC_MUST_USE wsync_status patch_encode(patch_codec *self, const patch_layout *layout,
                                         delta_changes changes, copy_pool *pool, char *patch,
                                         uint64_t room, uint64_t *size, wsync_error *error);

/* The patch is not trusted: a damaged one is WSYNC_ERR_CORRUPT. It writes only within the layout's
 * counts and runs, and after a success every position lies within its tile. */
WSYNC_MUST_USE wsync_status patch_decode(patch_codec *self, const patch_layout *layout, span patch,
                                         copy_pool *pool, delta_changes changes,
                                         wsync_error *error);

void patch_codec_destroy(patch_codec *self);

#endif

/* What a patch's encoder and decoder share. A patch is a run of blocks, each for some neighbouring
 * tiles, which threads work on independently. */
#ifndef COMMON_DELTA_PATCH_BLOCKS_H
#define COMMON_DELTA_PATCH_BLOCKS_H

#include <zstd.h>

#include "common/delta/patch.h"

enum {
    /* Limits of the format, which bound a decoder's memory. */
    PATCH_MOST_BLOCK_TILES = 4096,
    PATCH_MOST_BLOCK_BYTES = 1 << 20,
    /* The counts, two of the gaps, and eight of the differences. */
    PATCH_PLANES = 11,
    PATCH_GAP_PLANE = 1,
    PATCH_DIFFERENCE_PLANE = 3,
    /* A tile's list is smaller than the tile. */
    PATCH_MOST_PLAIN_BYTES = 2 * PATCH_MOST_BLOCK_TILES + PATCH_MOST_BLOCK_BYTES
};

typedef struct patch_header {
    uint32_t tiles;
    uint32_t packed_bytes;
    uint32_t dense_bytes;
} patch_header;

typedef struct patch_block {
    patch_header header;
    uint64_t first_tile;
    const char *body;    /* in the patch that is decoded */
    blob packed;         /* that has been encoded */
    const char *problem; /* static text; NULL if all is well */
} patch_block;

typedef struct patch_worker {
    ZSTD_CCtx *packer;
    ZSTD_DCtx *unpacker;
    uint8_t plain[PATCH_MOST_PLAIN_BYTES];
} patch_worker;

/* A place in a walk over a layout's tiles. */
typedef struct patch_tile {
    const delta_run *run;
    uint64_t number;
    uint64_t offset; /* in the chunk */
    uint32_t bytes;
    uint32_t width;
} patch_tile;

/* The first is a search, and the second a step. Past the last tile they give one of no bytes. */
patch_tile patch_tile_at(const patch_layout *layout, uint64_t number);
patch_tile patch_tile_after(const patch_layout *layout, patch_tile tile);

/* Sets where each plane begins, and then the end, from the block's `counts`. */
void patch_place_planes(const patch_layout *layout, const patch_block *block,
                        const uint16_t *counts, size_t starts[PATCH_PLANES + 1]);

/* NULL if memory runs out. */
patch_block *patch_add_block(patch_codec *self, uint64_t first_tile);

/* A block's problem, if it is not the patch's fault. */
extern const char patch_no_memory[];

/* Calls `work`, which gives the block's problem, for every block. Gives the first problem. */
typedef const char *patch_work(const void *context, patch_block *block, patch_worker *worker);
const char *patch_share_blocks(patch_codec *self, copy_pool *pool, patch_work *work,
                               const void *context);

#endif

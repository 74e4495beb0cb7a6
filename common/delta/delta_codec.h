/* What a patch's encoder and decoder share. A patch is a run of blocks, each for some neighbouring
 * tiles, which threads work on independently. */
#ifndef COMMON_DELTA_DELTA_CODEC_H
#define COMMON_DELTA_DELTA_CODEC_H

#include <zstd.h>

#include "common/delta/delta_layout.h"

enum {
    /* Limits of the format, which bound a decoder's memory. */
    DELTA_MOST_BLOCK_TILES = 4096,
    DELTA_MOST_BLOCK_BYTES = 1 << 20,
    /* The counts, two of the gaps, and eight of the differences. */
    DELTA_PLANES = 11,
    DELTA_GAP_PLANE = 1,
    DELTA_DIFFERENCE_PLANE = 3,
    /* A tile's list is smaller than the tile. */
    DELTA_MOST_PLAIN_BYTES = 2 * DELTA_MOST_BLOCK_TILES + DELTA_MOST_BLOCK_BYTES
};

typedef struct delta_header {
    uint32_t tiles;
    uint32_t packed_bytes;
    uint32_t dense_bytes;
} delta_header;

typedef struct delta_block {
    delta_header header;
    uint64_t first_tile;
    const char *body;    /* in the patch that is decoded */
    blob packed;         /* that has been encoded */
    const char *problem; /* static text; NULL if all is well */
} delta_block;

typedef struct delta_worker {
    ZSTD_CCtx *packer;
    ZSTD_DCtx *unpacker;
    uint8_t plain[DELTA_MOST_PLAIN_BYTES];
} delta_worker;

/* The working memory of encoding or decoding. Starts zeroed. One thread at a time. */
typedef struct delta_codec {
    delta_block *blocks;
    size_t block_count;
    size_t block_capacity;
    delta_worker *workers[COPY_MOST_THREADS];
} delta_codec;

void delta_codec_destroy(delta_codec *self);

/* Sets where each plane begins, and then the end, from the block's `counts`. */
void delta_place_planes(const delta_layout *layout, const delta_block *block,
                        const uint16_t *counts, size_t starts[DELTA_PLANES + 1]);

/* NULL if memory runs out. */
delta_block *delta_add_block(delta_codec *self, uint64_t first_tile);

/* A block's problem, if it is not the patch's fault. */
extern const char delta_no_memory[];

/* Calls `work`, which gives the block's problem, for every block. Gives the first problem. */
typedef const char *delta_work(const void *context, delta_block *block, delta_worker *worker);
const char *delta_share_blocks(delta_codec *self, copy_pool *pool, delta_work *work,
                               const void *context);

#endif

/* The state of a delta's encoder or decoder. A delta is a series of blocks, each for some
 * neighbouring tiles, and threads work on different blocks at once. */
#ifndef COMMON_DELTA_DELTA_CODEC_H
#define COMMON_DELTA_DELTA_CODEC_H

#include <zstd.h>

#include "common/delta/delta_layout.h"

enum {
    /* Limits of the format, which bound a decoder's memory. */
    DELTA_MOST_BLOCK_TILES = 4096,
    DELTA_MOST_BLOCK_BYTES = 1 << 20,
    /* A block's bytes are sorted into planes: one for the tiles' counts, two for the bytes of the
     * gaps between positions, and eight for the bytes of the differences. */
    DELTA_PLANES = 11,
    DELTA_GAP_PLANE = 1,
    DELTA_DIFFERENCE_PLANE = 3,
    /* Before compression. A tile's list of changes is always smaller than the tile. */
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
    const char *body;    /* in the delta that is decoded */
    blob packed;         /* the encoder's compressed planes */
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

/* The `problem` of a block for which memory ran out, as opposed to one that is damaged. */
extern const char delta_no_memory[];

/* Calls `work`, which gives the block's problem, for every block. Gives the first problem. */
typedef const char *delta_work(const void *context, delta_block *block, delta_worker *worker);
const char *delta_share_blocks(delta_codec *self, copy_pool *pool, delta_work *work,
                               const void *context);

#endif

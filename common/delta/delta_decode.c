/* Reading a delta. The layout is this end's own, and every number in the delta is checked against
 * it before it is used. */
#include "common/delta/delta.h"
#include "kernels/cpu/delta_loops.h"

typedef struct decoding {
    const delta_layout *layout;
    delta_changes changes;
} decoding;

/* Reads one tile's changes from the planes into `list`, and gives its last position plus 1.
 * Positions only rise, so checking that one checks them all. */
COPY_INLINE uint32_t join_changes(uint32_t width, char *restrict list, uint32_t count,
                                  const uint8_t **planes) {
    char *positions = list + delta_positions_at(count, width);
    const uint8_t *restrict lows = planes[DELTA_GAP_PLANE];
    const uint8_t *restrict highs = planes[DELTA_GAP_PLANE + 1];
    uint32_t next = 0;
    for (size_t i = 0; i < count; i++) {
        next += (uint32_t)(lows[i] | highs[i] << 8);
        delta_store(positions, i, 2, next++);
    }
    const uint8_t *bytes[8];
    memcpy((void *)bytes, (const void *)(planes + DELTA_DIFFERENCE_PLANE), sizeof(bytes));
    for (size_t i = 0; i < count; i++) {
        uint64_t folded = 0;
        for (uint32_t byte = 0; byte < width; byte++) {
            folded |= (uint64_t)bytes[byte][i] << 8 * byte;
        }
        delta_store(list, i, width, folded >> 1 ^ -(folded & 1));
    }
    for (uint32_t plane = DELTA_GAP_PLANE; plane < DELTA_DIFFERENCE_PLANE + width; plane++) {
        planes[plane] += count;
    }
    return next;
}

static const char *check_counts(const decoding *job, const delta_block *block) {
    uint64_t bytes = 0;
    uint64_t dense_bytes = 0;
    delta_tile tile = delta_tile_at(job->layout, block->first_tile);
    for (uint32_t i = 0; i < block->header.tiles; i++, tile = delta_tile_after(job->layout, tile)) {
        uint32_t count = job->changes.counts[tile.number];
        if (count != DELTA_DENSE && count > delta_most_changes(tile.bytes, tile.width)) {
            return "a tile lists too many changes";
        }
        bytes += tile.bytes;
        dense_bytes += count == DELTA_DENSE ? tile.bytes : 0;
    }
    if (bytes > DELTA_MOST_BLOCK_BYTES) {
        return "a block is too large";
    }
    return dense_bytes == block->header.dense_bytes ? NULL : "a block's dense tiles do not fit it";
}

static const char *read_tiles(const decoding *job, const delta_block *block,
                              const uint8_t **planes) {
    const char *dense = block->body + block->header.packed_bytes;
    delta_tile tile = delta_tile_at(job->layout, block->first_tile);
    for (uint32_t i = 0; i < block->header.tiles; i++, tile = delta_tile_after(job->layout, tile)) {
        uint32_t count = job->changes.counts[tile.number];
        char *list = job->changes.bytes + tile.offset;
        if (count == DELTA_DENSE) {
            memcpy(list, dense, tile.bytes);
            dense += tile.bytes;
        } else if ((uint64_t)DELTA_BY_WIDTH(join_changes, tile.width, list, count, planes) *
                       tile.width >
                   tile.bytes) {
            return "a change lies outside its tile";
        }
    }
    return NULL;
}

static const char *decode_block(const void *context, delta_block *block, delta_worker *worker) {
    const decoding *job = context;
    worker->unpacker = worker->unpacker != NULL ? worker->unpacker : ZSTD_createDCtx();
    if (worker->unpacker == NULL) {
        return delta_no_memory;
    }
    /* Decompressing in one call allocates no window, however large a one the frame asks for. */
    size_t plain = ZSTD_decompressDCtx(worker->unpacker, worker->plain, sizeof(worker->plain),
                                       block->body, block->header.packed_bytes);
    if (ZSTD_isError(plain)) {
        return ZSTD_getErrorName(plain);
    }
    size_t count_bytes = block->header.tiles * sizeof(uint16_t);
    if (plain < count_bytes) {
        return "a block lacks its counts";
    }
    memcpy(job->changes.counts + block->first_tile, worker->plain, count_bytes);
    const char *problem = check_counts(job, block);
    if (problem != NULL) {
        return problem;
    }
    size_t starts[DELTA_PLANES + 1];
    delta_place_planes(job->layout, block, job->changes.counts, starts);
    if (starts[DELTA_PLANES] != plain) {
        return "a block's changes do not fit its counts";
    }
    const uint8_t *planes[DELTA_PLANES];
    for (size_t plane = 0; plane < DELTA_PLANES; plane++) {
        planes[plane] = worker->plain + starts[plane];
    }
    return read_tiles(job, block, planes);
}

static const char *find_blocks(delta_codec *self, const delta_layout *layout, span rest) {
    self->block_count = 0;
    for (uint64_t tile = 0; tile < layout->tiles;) {
        delta_header header;
        if (rest.size < sizeof(header)) {
            return "it ends early";
        }
        memcpy(&header, rest.data, sizeof(header));
        uint64_t size = sizeof(header) + (uint64_t)header.packed_bytes + header.dense_bytes;
        if (size > rest.size) {
            return "it ends early";
        }
        if (header.tiles == 0 ||
            header.tiles > SMALLER(layout->tiles - tile, DELTA_MOST_BLOCK_TILES)) {
            return "its blocks do not fit the chunk's tiles";
        }
        delta_block *block = delta_add_block(self, tile);
        if (block == NULL) {
            return delta_no_memory;
        }
        block->header = header;
        block->body = rest.data + sizeof(header);
        rest = (span){rest.data + size, rest.size - size};
        tile += header.tiles;
    }
    return rest.size == 0 ? NULL : "it goes on after its last block";
}

wsync_status delta_decode(delta_codec *self, const delta_layout *layout, span delta,
                          copy_pool *pool, delta_changes changes, wsync_error *error) {
    const char *problem = find_blocks(self, layout, delta);
    if (problem == NULL) {
        problem = delta_share_blocks(self, pool, decode_block, &(decoding){layout, changes});
    }
    if (problem == delta_no_memory) {
        return error_no_memory(error);
    }
    return problem == NULL ? WSYNC_OK
                           : error_set(error, WSYNC_ERR_CORRUPT, "a delta is damaged: %s", problem);
}

/* Changes become gaps and signed differences, each byte of which has a plane of its own. The upper
 * planes are then nearly all zero, and the lower ones each get their own Huffman table. */
#include "common/delta/delta.h"
#include "kernels/cpu/delta_loops.h"

typedef struct encoding {
    const delta_layout *layout;
    delta_changes changes;
} encoding;

COPY_INLINE void spread_changes(uint32_t width, const char *restrict list, uint32_t count,
                                uint8_t **planes) {
    const char *positions = list + delta_positions_at(count, width);
    uint8_t *restrict lows = planes[DELTA_GAP_PLANE];
    uint8_t *restrict highs = planes[DELTA_GAP_PLANE + 1];
    lows[0] = (uint8_t)positions[0];
    highs[0] = (uint8_t)positions[1];
    const uint16_t *words = (const uint16_t *)positions;
    for (size_t i = 1; i < count; i++) {
        uint16_t gap = (uint16_t)(words[i] - words[i - 1] - 1);
        lows[i] = (uint8_t)gap;
        highs[i] = (uint8_t)(gap >> 8);
    }
    for (uint32_t byte = 0; byte < width; byte++) {
        uint8_t *restrict plane = planes[DELTA_DIFFERENCE_PLANE + byte];
        const uint8_t *bytes = (const uint8_t *)list;
        /* One byte of (d << 1) ^ (d >> all), in a form that the compiler vectorises. */
        for (size_t i = 0; i < count; i++) {
            uint8_t carry = byte > 0 ? bytes[i * width + byte - 1] >> 7 : 0;
            uint8_t sign = (uint8_t) - (bytes[i * width + width - 1] >> 7);
            plane[i] = (uint8_t)(bytes[i * width + byte] << 1 | carry) ^ sign;
        }
    }
    for (uint32_t plane = DELTA_GAP_PLANE; plane < DELTA_DIFFERENCE_PLANE + width; plane++) {
        planes[plane] += count;
    }
}

/* The planes hold runs of zeros but no other repeats, so any search for those is wasted time, and
 * what it finds by chance takes more bits than the literals would. */
static ZSTD_CCtx *create_packer(void) {
    ZSTD_CCtx *packer = ZSTD_createCCtx();
    if (packer != NULL) {
        (void)ZSTD_CCtx_setParameter(packer, ZSTD_c_compressionLevel, 1);
        (void)ZSTD_CCtx_setParameter(packer, ZSTD_c_hashLog, 6);
        (void)ZSTD_CCtx_setParameter(packer, ZSTD_c_minMatch, 7);
        (void)ZSTD_CCtx_setParameter(packer, ZSTD_c_checksumFlag, 1);
    }
    return packer;
}

/* False if memory runs out. */
static bool pack_planes(delta_worker *worker, const size_t *starts, blob *packed) {
    worker->packer = worker->packer != NULL ? worker->packer : create_packer();
    size_t plain = starts[DELTA_PLANES];
    size_t room = ZSTD_compressBound(plain) + (size_t)DELTA_PLANES * 16;
    if (worker->packer == NULL || !array_reserve(&packed->data, &packed->capacity, room, 1)) {
        return false;
    }
    (void)ZSTD_CCtx_reset(worker->packer, ZSTD_reset_session_only);
    (void)ZSTD_CCtx_setPledgedSrcSize(worker->packer, plain);
    ZSTD_outBuffer out = {packed->data, room, 0};
    for (size_t plane = 0; starts[plane] < plain; plane++) {
        ZSTD_inBuffer in = {worker->plain + starts[plane], starts[plane + 1] - starts[plane], 0};
        if (ZSTD_compressStream2(worker->packer, &out, &in,
                                 starts[plane + 1] == plain ? ZSTD_e_end : ZSTD_e_flush) != 0) {
            return false;
        }
    }
    packed->size = out.pos;
    return true;
}

static const char *encode_block(const void *context, delta_block *block, delta_worker *worker) {
    const encoding *job = context;
    const uint16_t *counts = job->changes.counts;
    size_t starts[DELTA_PLANES + 1];
    uint8_t *planes[DELTA_PLANES];
    delta_place_planes(job->layout, block, counts, starts);
    for (size_t plane = 0; plane < DELTA_PLANES; plane++) {
        planes[plane] = worker->plain + starts[plane];
    }
    memcpy(planes[0], counts + block->first_tile, starts[1]);
    delta_tile tile = delta_tile_at(job->layout, block->first_tile);
    for (uint32_t i = 0; i < block->header.tiles; i++, tile = delta_tile_after(job->layout, tile)) {
        uint32_t count = counts[tile.number];
        if (count == DELTA_DENSE) {
            block->header.dense_bytes += tile.bytes;
        } else if (count > 0) {
            DELTA_BY_WIDTH(spread_changes, tile.width, job->changes.bytes + tile.offset, count,
                           planes);
        }
    }
    bool packed = pack_planes(worker, starts, &block->packed);
    block->header.packed_bytes = (uint32_t)block->packed.size;
    return packed ? NULL : delta_no_memory;
}

/* False if memory runs out. */
static bool cut_blocks(delta_codec *self, const delta_layout *layout) {
    self->block_count = 0;
    for (delta_tile tile = delta_tile_at(layout, 0); tile.bytes > 0;) {
        delta_block *block = delta_add_block(self, tile.number);
        if (block == NULL) {
            return false;
        }
        for (uint32_t bytes = 0; tile.bytes > 0 && bytes + tile.bytes <= DELTA_MOST_BLOCK_BYTES &&
                                 block->header.tiles < DELTA_MOST_BLOCK_TILES;
             tile = delta_tile_after(layout, tile)) {
            bytes += tile.bytes;
            block->header.tiles++;
        }
    }
    return true;
}

static char *append(char *end, const void *bytes, size_t size) {
    memcpy(end, bytes, size);
    return end + size;
}

static char *write_block(const encoding *job, const delta_block *block, char *end) {
    end = append(end, &block->header, sizeof(block->header));
    end = append(end, block->packed.data, block->packed.size);
    delta_tile tile = delta_tile_at(job->layout, block->first_tile);
    for (uint32_t i = 0; i < block->header.tiles; i++, tile = delta_tile_after(job->layout, tile)) {
        if (job->changes.counts[tile.number] == DELTA_DENSE) {
            end = append(end, job->changes.bytes + tile.offset, tile.bytes);
        }
    }
    return end;
}

wsync_status delta_encode(delta_codec *self, const delta_layout *layout, delta_changes changes,
                          copy_pool *pool, char *delta, uint64_t room, uint64_t *size,
                          wsync_error *error) {
    encoding job = {layout, changes};
    if (!cut_blocks(self, layout) || delta_share_blocks(self, pool, encode_block, &job) != NULL) {
        return error_no_memory(error);
    }
    uint64_t total = 0;
    for (size_t i = 0; i < self->block_count; i++) {
        const delta_header *header = &self->blocks[i].header;
        total += sizeof(*header) + header->packed_bytes + header->dense_bytes;
    }
    *size = total <= room ? total : 0;
    for (size_t i = 0; total <= room && i < self->block_count; i++) {
        delta = write_block(&job, &self->blocks[i], delta);
    }
    return WSYNC_OK;
}

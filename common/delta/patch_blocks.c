#include "common/delta/patch_blocks.h"

#include <stdatomic.h>
#include <stdlib.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "patches travel little-endian");

const char patch_no_memory[] = "out of host memory";

typedef struct laying {
    patch_layout *layout;
    const manifest *stream;
} laying;

static wsync_status add_run(void *context, uint32_t index, stream_range chunk, wsync_error *error) {
    const laying *job = context;
    patch_layout *self = job->layout;
    const manifest_entry *entry = &job->stream->entries[index];
    stream_range part = stream_overlap(chunk, stream_range_of(entry));
    if (entry->holder != index || part.begin == part.end) {
        return WSYNC_OK;
    }
    if (!array_reserve(&self->runs, &self->run_capacity, self->count + 1, sizeof(delta_run)) ||
        !array_reserve(&self->entries, &self->entry_capacity, self->count + 1, sizeof(uint32_t))) {
        return error_no_memory(error);
    }
    self->entries[self->count] = index;
    self->runs[self->count] = (delta_run){part.begin - chunk.begin, part.end - part.begin,
                                          self->tiles, dtype_word_bytes(entry->dtype)};
    self->tiles += delta_run_tiles(&self->runs[self->count++]);
    return WSYNC_OK;
}

wsync_status patch_layout_build(patch_layout *self, const manifest *stream, size_t *cursor,
                                stream_range chunk, wsync_error *error) {
    self->count = self->tiles = 0;
    return plan_visit(stream, cursor, chunk, add_run, &(laying){self, stream}, error);
}

void patch_layout_destroy(patch_layout *self) {
    free(self->runs);
    free(self->entries);
    *self = (patch_layout){0};
}

static patch_tile tile_in(const patch_layout *layout, const delta_run *run, uint64_t number) {
    if (number >= layout->tiles) {
        return (patch_tile){.number = number};
    }
    uint64_t within = number - run->first_tile;
    return (patch_tile){run, number, run->offset + within * DELTA_TILE_BYTES,
                        delta_tile_bytes(run, within), run->width};
}

patch_tile patch_tile_at(const patch_layout *layout, uint64_t number) {
    return number < layout->tiles
               ? tile_in(layout, &layout->runs[delta_find_run(layout->runs, layout->count, number)],
                         number)
               : (patch_tile){.number = number};
}

patch_tile patch_tile_after(const patch_layout *layout, patch_tile tile) {
    if (tile.run == NULL) {
        return tile;
    }
    bool ends_run = tile.offset + tile.bytes == tile.run->offset + tile.run->bytes;
    return tile_in(layout, tile.run + ends_run, tile.number + 1);
}

void patch_place_planes(const patch_layout *layout, const patch_block *block,
                        const uint16_t *counts, size_t starts[PATCH_PLANES + 1]) {
    size_t sizes[PATCH_PLANES] = {block->header.tiles * sizeof(*counts)};
    patch_tile tile = patch_tile_at(layout, block->first_tile);
    for (uint32_t i = 0; i < block->header.tiles; i++, tile = patch_tile_after(layout, tile)) {
        uint32_t count = counts[tile.number] != DELTA_DENSE ? counts[tile.number] : 0;
        for (uint32_t plane = PATCH_GAP_PLANE; plane < PATCH_DIFFERENCE_PLANE + tile.width;
             plane++) {
            sizes[plane] += count;
        }
    }
    starts[0] = 0;
    for (size_t plane = 0; plane < PATCH_PLANES; plane++) {
        starts[plane + 1] = starts[plane] + sizes[plane];
    }
}

patch_block *patch_add_block(patch_codec *self, uint64_t first_tile) {
    size_t known = self->block_capacity;
    if (!array_reserve(&self->blocks, &self->block_capacity, self->block_count + 1,
                       sizeof(patch_block))) {
        return NULL;
    }
    memset(self->blocks + known, 0, (self->block_capacity - known) * sizeof(patch_block));
    patch_block *added = &self->blocks[self->block_count++];
    *added = (patch_block){.first_tile = first_tile, .packed = added->packed};
    return added;
}

typedef struct sharing {
    patch_codec *codec;
    patch_work *work;
    const void *context;
    _Atomic size_t next;
} sharing;

static void work_on_blocks(void *context, unsigned number) {
    sharing *job = context;
    patch_worker **worker = &job->codec->workers[number];
    for (size_t i; (i = atomic_fetch_add(&job->next, 1)) < job->codec->block_count;) {
        patch_block *block = &job->codec->blocks[i];
        *worker = *worker != NULL ? *worker : calloc(1, sizeof(**worker));
        block->problem =
            *worker != NULL ? job->work(job->context, block, *worker) : patch_no_memory;
    }
}

const char *patch_share_blocks(patch_codec *self, copy_pool *pool, patch_work *work,
                               const void *context) {
    copy_pool_share(self->block_count > 1 ? pool : NULL, work_on_blocks,
                    &(sharing){self, work, context, 0});
    for (size_t i = 0; i < self->block_count; i++) {
        if (self->blocks[i].problem != NULL) {
            return self->blocks[i].problem;
        }
    }
    return NULL;
}

void patch_codec_destroy(patch_codec *self) {
    for (size_t i = 0; i < self->block_capacity; i++) {
        blob_destroy(&self->blocks[i].packed);
    }
    free(self->blocks);
    for (size_t i = 0; i < COUNT_OF(self->workers); i++) {
        if (self->workers[i] != NULL) {
            ZSTD_freeCCtx(self->workers[i]->packer);
            ZSTD_freeDCtx(self->workers[i]->unpacker);
            free(self->workers[i]);
        }
    }
    *self = (patch_codec){0};
}

#include "common/delta/delta_codec.h"

#include <stdatomic.h>
#include <stdlib.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "deltas travel little-endian");

const char delta_no_memory[] = "out of host memory";

void delta_place_planes(const delta_layout *layout, const delta_block *block,
                        const uint16_t *counts, size_t starts[DELTA_PLANES + 1]) {
    size_t sizes[DELTA_PLANES] = {block->header.tiles * sizeof(*counts)};
    delta_tile tile = delta_tile_at(layout, block->first_tile);
    for (uint32_t i = 0; i < block->header.tiles; i++, tile = delta_tile_after(layout, tile)) {
        uint32_t count = counts[tile.number] != DELTA_DENSE ? counts[tile.number] : 0;
        for (uint32_t plane = DELTA_GAP_PLANE; plane < DELTA_DIFFERENCE_PLANE + tile.width;
             plane++) {
            sizes[plane] += count;
        }
    }
    starts[0] = 0;
    for (size_t plane = 0; plane < DELTA_PLANES; plane++) {
        starts[plane + 1] = starts[plane] + sizes[plane];
    }
}

delta_block *delta_add_block(delta_codec *self, uint64_t first_tile) {
    size_t known = self->block_capacity;
    if (!array_reserve(&self->blocks, &self->block_capacity, self->block_count + 1,
                       sizeof(delta_block))) {
        return NULL;
    }
    memset(self->blocks + known, 0, (self->block_capacity - known) * sizeof(delta_block));
    delta_block *added = &self->blocks[self->block_count++];
    *added = (delta_block){.first_tile = first_tile, .packed = added->packed};
    return added;
}

typedef struct block_job {
    delta_codec *codec;
    delta_work *work;
    const void *context;
    _Atomic size_t next;
} block_job;

static void work_on_blocks(void *context, unsigned number) {
    block_job *job = context;
    delta_worker **worker = &job->codec->workers[number];
    for (size_t i; (i = atomic_fetch_add(&job->next, 1)) < job->codec->block_count;) {
        delta_block *block = &job->codec->blocks[i];
        *worker = *worker != NULL ? *worker : calloc(1, sizeof(**worker));
        block->problem =
            *worker != NULL ? job->work(job->context, block, *worker) : delta_no_memory;
    }
}

const char *delta_share_blocks(delta_codec *self, copy_pool *pool, delta_work *work,
                               const void *context) {
    copy_pool_share(self->block_count > 1 ? pool : NULL, work_on_blocks,
                    &(block_job){self, work, context, 0});
    for (size_t i = 0; i < self->block_count; i++) {
        if (self->blocks[i].problem != NULL) {
            return self->blocks[i].problem;
        }
    }
    return NULL;
}

void delta_codec_destroy(delta_codec *self) {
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
    *self = (delta_codec){0};
}

#include "common/delta/delta_layout.h"

#include <stdlib.h>

typedef struct layout_job {
    delta_layout *layout;
    const manifest *payload;
} layout_job;

static wsync_status add_run(void *context, uint32_t index, byte_range chunk, wsync_error *error) {
    const layout_job *job = context;
    delta_layout *self = job->layout;
    const manifest_entry *entry = &job->payload->entries[index];
    byte_range part = byte_range_overlap(chunk, payload_range_of(entry));
    if (entry->original != index || part.begin == part.end) {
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

wsync_status delta_layout_build(delta_layout *self, const manifest *payload, size_t *cursor,
                                byte_range chunk, wsync_error *error) {
    self->count = self->tiles = 0;
    return plan_visit(payload, cursor, chunk, add_run, &(layout_job){self, payload}, error);
}

void delta_layout_destroy(delta_layout *self) {
    free(self->runs);
    free(self->entries);
    *self = (delta_layout){0};
}

static delta_tile tile_in(const delta_layout *layout, const delta_run *run, uint64_t number) {
    if (number >= layout->tiles) {
        return (delta_tile){.number = number};
    }
    uint64_t within = number - run->first_tile;
    return (delta_tile){run, number, run->offset + within * DELTA_TILE_BYTES,
                        delta_tile_bytes(run, within), run->width};
}

delta_tile delta_tile_at(const delta_layout *layout, uint64_t number) {
    return number < layout->tiles
               ? tile_in(layout, &layout->runs[delta_find_run(layout->runs, layout->count, number)],
                         number)
               : (delta_tile){.number = number};
}

delta_tile delta_tile_after(const delta_layout *layout, delta_tile tile) {
    if (tile.run == NULL) {
        return tile;
    }
    bool ends_run = tile.offset + tile.bytes == tile.run->offset + tile.run->bytes;
    return tile_in(layout, tile.run + ends_run, tile.number + 1);
}

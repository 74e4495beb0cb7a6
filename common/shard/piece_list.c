#include "common/shard/piece_list.h"

#include <stdlib.h>

wsync_status piece_list_add(piece_list *self, const manifest *from, size_t index, region part,
                            uint32_t held, uint32_t served, wsync_error *error) {
    size_t at = self->pieces.count;
    if (at >= SMALLER(self->held_capacity, self->want_capacity) &&
        (!array_reserve(&self->held, &self->held_capacity, at + 1, sizeof(held)) ||
         !array_reserve(&self->wants, &self->want_capacity, at + 1, sizeof(served)))) {
        return error_no_memory(error);
    }
    self->held[at] = held;
    self->wants[at] = served;
    return manifest_add_piece(&self->pieces, from, index, part, error);
}

void piece_list_destroy(piece_list *self) {
    manifest_destroy(&self->pieces);
    free(self->held);
    free(self->wants);
    *self = (piece_list){0};
}

wsync_status shared_list_set_ranks(shared_list *self, const uint32_t *ranks, uint32_t count,
                                   wsync_error *error) {
    self->ranks = malloc(count * sizeof(*ranks));
    if (self->ranks == NULL) {
        return error_no_memory(error);
    }
    memcpy(self->ranks, ranks, count * sizeof(*ranks));
    self->rank_count = count;
    return WSYNC_OK;
}

int64_t *shared_list_add_region(shared_list *self, int ndim) {
    size_t start = self->offset_count;
    size_t end = start + (size_t)ndim * self->rank_count;
    /* One more, so that a scalar's offset is not NULL. */
    if (!array_reserve(&self->offsets, &self->offset_capacity, end + 1, sizeof(*self->offsets)) ||
        !array_reserve(&self->starts, &self->region_capacity, self->region_count + 1,
                       sizeof(*self->starts))) {
        return NULL;
    }
    self->starts[self->region_count++] = start;
    self->offset_count = end;
    return self->offsets + start;
}

wsync_status shared_list_add(shared_list *self, const manifest *from, size_t index, uint32_t number,
                             const int64_t *shape, uint32_t held, uint32_t served,
                             wsync_error *error) {
    size_t at = self->first.pieces.count;
    if (!array_reserve(&self->region_of, &self->piece_capacity, at + 1, sizeof(number))) {
        return error_no_memory(error);
    }
    self->region_of[at] = number;
    region part = {from->entries[index].ndim, self->offsets + self->starts[number], shape};
    return piece_list_add(&self->first, from, index, part, held, served, error);
}

void shared_list_destroy(shared_list *self) {
    piece_list_destroy(&self->first);
    free(self->ranks);
    free(self->region_of);
    free(self->starts);
    free(self->offsets);
    *self = (shared_list){0};
}

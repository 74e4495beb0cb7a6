#include "common/shard/source_choice.h"

#include <stdlib.h>

#include "common/shard/partition.h"
#include "common/tensor/view.h"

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

/* ---- Gaps ---- */

static bool is_covered(region part, const cell *first, const cell *end) {
    int64_t missing = region_elements(part);
    for (const cell *next = first; next < end; next++) {
        box shared;
        missing -= box_intersect(&shared, part, next->part);
    }
    return missing == 0;
}

/* Finds the first element of `part` that no cell has, by halving along each axis in turn. */
static void find_hole(box *hole, region part, const cell *first, const cell *end) {
    region rest = {part.ndim, hole->offset, hole->shape};
    box_intersect(hole, part, part);
    for (int axis = 0; axis < part.ndim; axis++) {
        while (hole->shape[axis] > 1) {
            int64_t size = hole->shape[axis];
            hole->shape[axis] = size / 2;
            if (is_covered(rest, first, end)) {
                hole->offset[axis] += size / 2;
                hole->shape[axis] = size - size / 2;
            }
        }
    }
}

/* Grows the hole along each axis, from the last, until it meets a cell. */
static void widen_hole(box *hole, region part, const cell *first, const cell *end) {
    region grown = {part.ndim, hole->offset, hole->shape};
    for (int axis = part.ndim - 1; axis >= 0; axis--) {
        hole->shape[axis] = part.offset[axis] + part.shape[axis] - hole->offset[axis];
        for (const cell *next = first; next < end; next++) {
            box shared;
            if (box_intersect(&shared, grown, next->part) > 0) {
                hole->shape[axis] = next->part.offset[axis] - hole->offset[axis];
            }
        }
    }
}

static wsync_status refuse_gap(const shard_map *map, const want *wanted, const cell *first,
                               const cell *end, wsync_error *error) {
    box hole = {0};
    find_hole(&hole, wanted->part, first, end);
    widen_hole(&hole, wanted->part, first, end);
    wsync_view whole = manifest_view(&map->tensors, wanted->tensor);
    return error_set(error, WSYNC_ERR_MISMATCH, "no producer rank holds %s of %.300s, which is %s",
                     region_describe((region){whole.ndim, hole.offset, hole.shape}).text,
                     whole.name, view_describe(&whole).text);
}

/* ---- Choosing sources ---- */

typedef struct search {
    source_choice *made;
    const shard_map *map;
    const uint8_t *distances;
    size_t pieces;
} search;

static const cell_holder *choose_holder(const search *self, const cell *part) {
    const cell_holder *best = self->map->partitions->holders + part->first_holder;
    const cell_holder *end = best + part->holder_count;
    const piece_list *lists = self->made->lists;
    const uint8_t *distances = self->distances;
    for (const cell_holder *next = best + 1; next < end; next++) {
        int further = distances != NULL ? distances[next->rank] - distances[best->rank] : 0;
        if (further < 0 ||
            (further == 0 && lists[next->rank].pieces.bytes < lists[best->rank].pieces.bytes)) {
            best = next;
        }
    }
    return best;
}

static wsync_status check_want(const manifest *tensors, const want *wanted, wsync_error *error) {
    if (wanted->tensor >= tensors->count) {
        return error_set(error, WSYNC_ERR_INVALID, "the producer has no tensor %u", wanted->tensor);
    }
    wsync_view view = manifest_view(tensors, wanted->tensor);
    region whole = manifest_region(tensors, wanted->tensor);
    if (!region_contains(whole, wanted->part)) {
        return error_set(error, WSYNC_ERR_MISMATCH, "%s does not lie within %.300s, which is %s",
                         region_describe(wanted->part).text, view.name, view_describe(&view).text);
    }
    if (wsync_dtype_bits(view.dtype) < 8 && !regions_equal(whole, wanted->part)) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "%.300s is %s, which is smaller than a byte and cannot be cut into shards",
                         view.name, wsync_dtype_name(view.dtype));
    }
    return WSYNC_OK;
}

static wsync_status source_want(search *self, const want *wanted, uint32_t index,
                                wsync_error *error) {
    const manifest *tensors = &self->map->tensors;
    const partitions *divided = self->map->partitions;
    TRY(check_want(tensors, wanted, error));
    const reference *references = divided->references + divided->first_reference[wanted->tensor];
    const cell *first = NULL;
    const cell *end = NULL;
    partitions_search(divided, wanted->tensor, wanted->part, &first, &end);
    /* Cells are disjoint, so counting elements proves that each has exactly one source. */
    int64_t missing = region_elements(wanted->part);
    box shared;
    region piece = {wanted->part.ndim, shared.offset, shared.shape};
    for (const cell *next = first; next < end && missing > 0; next++) {
        int64_t elements = box_intersect(&shared, wanted->part, next->part);
        if (elements == 0) {
            continue;
        }
        if (++self->pieces > SOURCE_CHOICE_MAX_PIECES) {
            return error_set(error, WSYNC_ERR_INVALID, "the update would come in over %d pieces",
                             SOURCE_CHOICE_MAX_PIECES);
        }
        const cell_holder *holder = choose_holder(self, next);
        TRY(piece_list_add(&self->made->lists[holder->rank], tensors, wanted->tensor, piece,
                           references[holder->reference].entry, index, error));
        missing -= elements;
    }
    return missing == 0 ? WSYNC_OK : refuse_gap(self->map, wanted, first, end, error);
}

wsync_status source_choice_build(source_choice *self, const shard_map *map, const want *wants,
                                 size_t count, const uint8_t *distances, wsync_error *error) {
    self->rank_count = 0;
    size_t had = self->list_capacity;
    if (!array_reserve(&self->lists, &self->list_capacity, map->rank_count, sizeof(piece_list))) {
        return error_no_memory(error);
    }
    for (size_t rank = 0; rank < self->list_capacity; rank++) {
        if (rank >= had) {
            self->lists[rank] = (piece_list){0};
        }
        manifest_clear(&self->lists[rank].pieces);
    }
    search work = {self, map, distances, 0};
    for (size_t i = 0; i < count; i++) {
        TRY(source_want(&work, &wants[i], (uint32_t)i, error));
    }
    self->rank_count = map->rank_count;
    return WSYNC_OK;
}

void source_choice_destroy(source_choice *self) {
    for (size_t rank = 0; rank < self->list_capacity; rank++) {
        piece_list_destroy(&self->lists[rank]);
    }
    free(self->lists);
    *self = (source_choice){0};
}

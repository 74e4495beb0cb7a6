#include "common/shard/want_patterns.h"

#include <stdlib.h>

#include "common/shard/partition.h"
#include "common/tensor/view.h"

/* ---- Gaps ---- */

/* Cells are disjoint, so it is enough to count elements. */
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

/* ---- Patterns ---- */

static wsync_status check_want(const shard_map *map, const want *wanted, wsync_error *error) {
    const manifest *tensors = &map->tensors;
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
    const cell *first = NULL;
    const cell *end = NULL;
    partitions_search(map->partitions, wanted->tensor, wanted->part, &first, &end);
    return is_covered(wanted->part, first, end) ? WSYNC_OK
                                                : refuse_gap(map, wanted, first, end, error);
}

typedef struct pattern_table {
    uint32_t *buckets; /* 1 + a pattern, or 0 */
    size_t count;      /* a power of two */
} pattern_table;

/* The bucket that has the want's pattern, or the empty one where it belongs. */
static uint32_t *bucket_of(const want_patterns *self, pattern_table known, const want *wanted) {
    const uint32_t *partition_of = self->map->partitions->of_tensor;
    uint64_t hash = hash_mix(partition_of[wanted->tensor]);
    for (int axis = 0; axis < wanted->part.ndim; axis++) {
        hash = hash_mix(hash + (uint64_t)wanted->part.offset[axis]);
        hash = hash_mix(hash + (uint64_t)wanted->part.shape[axis]);
    }
    for (;; hash++) {
        uint32_t *bucket = &known.buckets[hash & (known.count - 1)];
        const want *other = *bucket != 0 ? &self->wants[self->all[*bucket - 1].first_want] : NULL;
        if (other == NULL || (partition_of[other->tensor] == partition_of[wanted->tensor] &&
                              regions_equal(other->part, wanted->part))) {
            return bucket;
        }
    }
}

/* Tensors that are divided alike have one dtype and shape, so only a new pattern is checked. */
static wsync_status add_want(want_patterns *self, pattern_table known, uint32_t index,
                             wsync_error *error) {
    const want *wanted = &self->wants[index];
    if (wanted->tensor >= self->map->tensors.count) {
        return error_set(error, WSYNC_ERR_INVALID, "the producer has no tensor %u", wanted->tensor);
    }
    uint32_t *bucket = bucket_of(self, known, wanted);
    self->next[index] = NO_TENSOR;
    if (*bucket != 0) {
        want_pattern *pattern = &self->all[*bucket - 1];
        self->next[pattern->last_want] = index;
        pattern->last_want = index;
        pattern->want_count++;
        return WSYNC_OK;
    }
    TRY(check_want(self->map, wanted, error));
    if (!array_reserve(&self->all, &self->capacity, self->count + 1, sizeof(want_pattern))) {
        return error_no_memory(error);
    }
    self->all[self->count++] = (want_pattern){index, index, 1};
    *bucket = (uint32_t)self->count;
    return WSYNC_OK;
}

wsync_status want_patterns_find(want_patterns *self, const shard_map *map, const want *wants,
                                size_t count, wsync_error *error) {
    *self = (want_patterns){.map = map,
                            .wants = wants,
                            .want_count = count,
                            .next = calloc(count + 1, sizeof(*self->next))};
    pattern_table known = {.count = 1};
    while (known.count <= 2 * count) {
        known.count *= 2;
    }
    known.buckets = calloc(known.count, sizeof(*known.buckets));
    wsync_status status =
        self->next != NULL && known.buckets != NULL ? WSYNC_OK : error_no_memory(error);
    for (uint32_t i = 0; status == WSYNC_OK && i < count; i++) {
        status = add_want(self, known, i, error);
    }
    free(known.buckets);
    return status;
}

void want_patterns_destroy(want_patterns *self) {
    free(self->next);
    free(self->all);
    *self = (want_patterns){0};
}

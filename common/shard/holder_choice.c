#include "common/shard/holder_choice.h"

#include <stdlib.h>

#include "kernels/fp8_types.h"

/* Every consumer that wants a tensor takes it from the same replica, so one large tensor could make
 * that rank's link the busiest by far. A part that is large beside what an average rank sends is
 * therefore cut into slices, which are dealt out apart. */
enum {
    SLICES_FOR_A_RANK = 16,
    LEAST_SLICED_BYTES = 4 << 20,
    MOST_SLICES = 256
};

#define NO_SERIES UINT32_MAX

/* A cell that a pattern meets. */
typedef struct wanted_cell {
    const cell *cell;
    uint32_t pattern;
    uint32_t holder_count; /* at the least distance */
    uint64_t want_bytes;   /* of one whole want of the pattern */
    uint64_t bytes;        /* of the slice that is being dealt out */
} wanted_cell;

/* Of the cells that are being dealt out, the holder with one number in each. */
typedef struct replica {
    uint64_t load; /* the bytes that those ranks send so far */
    uint64_t step; /* what one more want adds to that */
    uint32_t number;
    uint32_t series;
    uint32_t want_count;
} replica;

typedef struct chooser {
    holder_choice *made;
    const want_patterns *patterns;
    const uint8_t *distances;
    uint64_t *loads; /* by rank */
    uint64_t slice_bytes;
    uint64_t pieces;
    wanted_cell *cells;
    size_t cell_count, cell_capacity;

    /* The cells that are being dealt out, which have one pattern and equally many holders. */
    wanted_cell *first, *end;
    cell_holder *holders; /* the nearest, of each in turn */
    size_t holder_capacity;
    replica *replicas; /* a heap, with the least load first */
} chooser;

static const want *first_want_of(const chooser *self, uint32_t pattern) {
    return &self->patterns->wants[self->patterns->all[pattern].first_want];
}

static uint64_t bytes_of(const chooser *self, const want *wanted, int64_t elements) {
    unsigned bits = wsync_dtype_bits(self->patterns->map->tensors.entries[wanted->tensor].dtype);
    return bits < 8 ? (uint64_t)elements / 8 * bits : (uint64_t)elements * (bits / 8);
}

/* Gives how many holders are at the least distance, and lists them if there is a `list`. */
static uint32_t find_nearest(const chooser *self, const cell *held, cell_holder *list) {
    const cell_holder *all = self->patterns->map->partitions->holders + held->first_holder;
    uint8_t least = UINT8_MAX;
    for (uint32_t i = 0; self->distances != NULL && i < held->holder_count; i++) {
        least = SMALLER(least, self->distances[all[i].rank]);
    }
    uint32_t count = 0;
    for (uint32_t i = 0; i < held->holder_count; i++) {
        if (self->distances == NULL || self->distances[all[i].rank] == least) {
            if (list != NULL) {
                list[count] = all[i];
            }
            count++;
        }
    }
    return count;
}

static wsync_status count_pieces(chooser *self, uint64_t more, wsync_error *error) {
    self->pieces += more;
    return self->pieces <= HOLDER_CHOICE_MAX_PIECES
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_INVALID, "the update would come in over %d pieces",
                           HOLDER_CHOICE_MAX_PIECES);
}

/* ---- The cells, in the order in which they are dealt out ---- */

static wsync_status list_cells(chooser *self, uint32_t pattern, wsync_error *error) {
    const shard_map *map = self->patterns->map;
    const want *wanted = first_want_of(self, pattern);
    uint32_t want_count = self->patterns->all[pattern].want_count;
    uint64_t bytes = bytes_of(self, wanted, region_elements(wanted->part));
    self->slice_bytes += bytes * want_count / map->rank_count / SLICES_FOR_A_RANK;
    const cell *next = NULL;
    const cell *end = NULL;
    for (partitions_search(map->partitions, wanted->tensor, wanted->part, &next, &end); next < end;
         next++) {
        box shared;
        if (box_intersect(&shared, wanted->part, next->part) == 0) {
            continue;
        }
        TRY(count_pieces(self, want_count, error));
        if (!array_reserve(&self->cells, &self->cell_capacity, self->cell_count + 1,
                           sizeof(wanted_cell))) {
            return error_no_memory(error);
        }
        self->cells[self->cell_count++] =
            (wanted_cell){next, pattern, find_nearest(self, next, NULL), bytes, 0};
    }
    return WSYNC_OK;
}

static int order_of(uint64_t a, uint64_t b) {
    return (a > b) - (a < b);
}

/* Cells with the least choice come first, and then the largest wants, so that what comes last can
 * even out the loads. */
static int compare_cells(const void *left, const void *right) {
    const wanted_cell *a = left;
    const wanted_cell *b = right;
    int order = order_of(a->holder_count, b->holder_count);
    order = order != 0 ? order : order_of(b->want_bytes, a->want_bytes);
    order = order != 0 ? order : order_of(a->pattern, b->pattern);
    return order != 0 ? order : order_of((uintptr_t)a->cell, (uintptr_t)b->cell);
}

/* Gives the elements in one slice of what is wanted of a cell, and if there are any, their region.
 */
static int64_t find_slice(const chooser *self, const wanted_cell *met, int64_t slice, box *found) {
    const want *wanted = first_want_of(self, met->pattern);
    int64_t elements = box_intersect(found, wanted->part, met->cell->part);
    uint64_t bytes = bytes_of(self, wanted, elements);
    bool is_packed = bytes < (uint64_t)elements;
    if (met->holder_count == 1 || bytes <= self->slice_bytes || is_packed) {
        return slice == 0 ? elements : 0;
    }
    int64_t slices = (int64_t)SMALLER((bytes - 1) / self->slice_bytes + 1, MOST_SLICES);
    int axis = 0;
    for (int later = 1; later < wanted->part.ndim && found->shape[axis] < slices; later++) {
        axis = found->shape[later] > found->shape[axis] ? later : axis;
    }
    int64_t extent = found->shape[axis];
    int64_t thickness = (extent - 1) / slices + 1;
    /* A block that two slices share would be read twice to find its scale. */
    thickness -= thickness > FP8_BLOCK ? thickness % FP8_BLOCK : 0;
    found->offset[axis] += slice * thickness;
    found->shape[axis] = SMALLER(thickness, LARGER(extent - slice * thickness, 0));
    return region_elements((region){wanted->part.ndim, found->offset, found->shape});
}

/* ---- Dealing one slice of some cells out to their replicas ---- */

static cell_holder holder_of(const chooser *self, const wanted_cell *met, uint32_t number) {
    return self->holders[(size_t)(met - self->first) * met->holder_count + number];
}

/* Gives the replica's load afterwards. `want_count` counts modulo 2^64. */
static uint64_t add_load(chooser *self, uint32_t number, uint64_t want_count) {
    for (const wanted_cell *met = self->first; met < self->end; met++) {
        self->loads[holder_of(self, met, number).rank] += met->bytes * want_count;
    }
    uint64_t load = 0;
    for (const wanted_cell *met = self->first; met < self->end; met++) {
        load += met->bytes > 0 ? self->loads[holder_of(self, met, number).rank] : 0;
    }
    return load;
}

static bool is_less_loaded(const replica *a, const replica *b) {
    return a->load != b->load ? a->load < b->load : a->number < b->number;
}

static void sift_down(replica *heap, uint32_t count, uint32_t at) {
    for (uint32_t child = 2 * at + 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && is_less_loaded(&heap[child + 1], &heap[child]);
        if (!is_less_loaded(&heap[child], &heap[at])) {
            return;
        }
        replica moved = heap[at];
        heap[at] = heap[child];
        heap[child] = moved;
    }
}

static void list_replicas(chooser *self, uint32_t count) {
    for (uint32_t number = count; number-- > 0;) {
        uint64_t with_one_more = add_load(self, number, 1);
        uint64_t load = add_load(self, number, UINT64_MAX);
        self->replicas[number] = (replica){load, with_one_more - load, number, NO_SERIES, 0};
        sift_down(self->replicas, count, number);
    }
}

static bool add_series(chooser *self, replica *chosen, int64_t slice) {
    holder_choice *made = self->made;
    chosen->series = (uint32_t)made->series_count++;
    for (const wanted_cell *met = self->first; met < self->end; met++) {
        box part = {0};
        size_t ndim = (size_t)met->cell->part.ndim;
        if (find_slice(self, met, slice, &part) == 0) {
            continue;
        }
        /* One more, so that a scalar's shape is not NULL. */
        if (!array_reserve(&made->dims, &made->dim_capacity, made->dim_count + 2 * ndim + 1,
                           sizeof(int64_t)) ||
            !array_reserve(&made->parts, &made->part_capacity, made->part_count + 1,
                           sizeof(series_part))) {
            return false;
        }
        made->parts[made->part_count++] = (series_part){
            chosen->series, holder_of(self, met, chosen->number), (int)ndim, made->dim_count};
        memcpy(made->dims + made->dim_count, part.offset, ndim * sizeof(int64_t));
        memcpy(made->dims + made->dim_count + ndim, part.shape, ndim * sizeof(int64_t));
        made->dim_count += 2 * ndim;
    }
    return true;
}

/* The wants go round the replicas in order, so all of those have work throughout an update. */
static wsync_status deal_slice(chooser *self, int64_t slice, wsync_error *error) {
    holder_choice *made = self->made;
    const want_pattern *pattern = &self->patterns->all[self->first->pattern];
    uint32_t count = self->first->holder_count;
    if (!array_reserve(&made->wants, &made->want_capacity, made->want_count + pattern->want_count,
                       sizeof(series_want))) {
        return error_no_memory(error);
    }
    list_replicas(self, count);
    for (uint32_t i = pattern->first_want; i != NO_TENSOR; i = self->patterns->next[i]) {
        replica *least = self->replicas;
        if (least->series == NO_SERIES && !add_series(self, least, slice)) {
            return error_no_memory(error);
        }
        made->wants[made->want_count++] = (series_want){least->series, i};
        least->want_count++;
        least->load += least->step;
        sift_down(self->replicas, count, 0);
    }
    for (const replica *next = self->replicas; next < self->replicas + count; next++) {
        (void)add_load(self, next->number, next->want_count);
    }
    return WSYNC_OK;
}

static wsync_status deal_cells(chooser *self, wsync_error *error) {
    size_t count = self->first->holder_count;
    if (!array_reserve(&self->holders, &self->holder_capacity,
                       (size_t)(self->end - self->first) * count, sizeof(cell_holder))) {
        return error_no_memory(error);
    }
    for (const wanted_cell *met = self->first; met < self->end; met++) {
        (void)find_nearest(self, met->cell, self->holders + (size_t)(met - self->first) * count);
    }
    uint64_t want_count = self->patterns->all[self->first->pattern].want_count;
    for (int64_t slice = 0;; slice++) {
        uint64_t parts = 0;
        for (wanted_cell *met = self->first; met < self->end; met++) {
            box part = {0};
            int64_t elements = find_slice(self, met, slice, &part);
            met->bytes = bytes_of(self, first_want_of(self, met->pattern), elements);
            parts += elements > 0;
        }
        if (parts == 0) {
            return WSYNC_OK;
        }
        /* Each cell's first slice was counted when it was listed. */
        TRY(count_pieces(self, slice > 0 ? parts * want_count : 0, error));
        TRY(deal_slice(self, slice, error));
    }
}

static wsync_status choose(chooser *self, wsync_error *error) {
    for (uint32_t pattern = 0; pattern < self->patterns->count; pattern++) {
        TRY(list_cells(self, pattern, error));
    }
    if (self->cell_count == 0) {
        return WSYNC_OK;
    }
    self->slice_bytes = LARGER(self->slice_bytes, LEAST_SLICED_BYTES);
    qsort(self->cells, self->cell_count, sizeof(wanted_cell), compare_cells);
    const wanted_cell *last = self->cells + self->cell_count;
    for (self->end = self->cells; self->end < last;) {
        self->first = self->end;
        while (self->end < last && self->end->pattern == self->first->pattern &&
               self->end->holder_count == self->first->holder_count) {
            self->end++;
        }
        TRY(deal_cells(self, error));
    }
    return WSYNC_OK;
}

wsync_status holder_choice_build(holder_choice *self, const want_patterns *patterns,
                                 const uint8_t *distances, wsync_error *error) {
    *self = (holder_choice){0};
    size_t room = patterns->map->rank_count + 1;
    chooser work = {.made = self,
                    .patterns = patterns,
                    .distances = distances,
                    .loads = calloc(room, sizeof(uint64_t)),
                    .replicas = calloc(room, sizeof(replica))};
    wsync_status status =
        work.loads != NULL && work.replicas != NULL ? choose(&work, error) : error_no_memory(error);
    free(work.loads);
    free(work.replicas);
    free(work.cells);
    free(work.holders);
    return status;
}

void holder_choice_destroy(holder_choice *self) {
    free(self->parts);
    free(self->wants);
    free(self->dims);
    *self = (holder_choice){0};
}

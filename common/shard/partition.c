#include "common/shard/partition.h"

#include <stdlib.h>

/* One rank's region of a tensor. */
typedef struct rank_region {
    region part;
    cell_holder holder;
} rank_region;

typedef struct builder {
    partitions *made;
    const shard_map *map;
    rank_region *regions; /* of the tensor that is being divided */
    size_t region_count;
    size_t region_capacity;
    uint64_t regions_seen;
    uint64_t comparisons;
} builder;

/* A scalar is one element along an axis that it does not have. */
static int64_t begin_of(region part, int axis) {
    return part.ndim > 0 ? part.offset[axis] : 0;
}

static int64_t end_of(region part, int axis) {
    return part.ndim > 0 ? part.offset[axis] + part.shape[axis] : 1;
}

static int order_of(int64_t a, int64_t b) {
    return (a > b) - (a < b);
}

/* ---- Which tensors are divided alike ---- */

static void list_references(partitions *self, const shard_map *map) {
    uint32_t *first = self->first_reference;
    for (size_t i = 0; i < map->entry_count; i++) {
        first[map->entries[i].tensor]++;
    }
    for (size_t tensor = 1; tensor <= map->tensors.count; tensor++) {
        first[tensor] += first[tensor - 1];
    }
    for (size_t i = map->entry_count; i-- > 0;) {
        const shard_map_entry *entry = &map->entries[i];
        uint32_t name_list = map->classes[entry->class_index].name_list;
        self->references[--first[entry->tensor]] =
            (reference){entry->class_index, (uint32_t)i - map->name_lists[name_list].first_entry};
    }
}

static int compare_classes(const partitions *self, uint32_t a, uint32_t b) {
    const uint32_t *first = self->first_reference;
    uint32_t count = first[a + 1] - first[a];
    int order = order_of(count, first[b + 1] - first[b]);
    for (uint32_t i = 0; order == 0 && i < count; i++) {
        order = order_of(self->references[first[a] + i].class_index,
                         self->references[first[b] + i].class_index);
    }
    return order;
}

static int compare_tensors(const void *left, const void *right, void *context) {
    uint32_t a = *(const uint32_t *)left;
    uint32_t b = *(const uint32_t *)right;
    int order = compare_classes(context, a, b);
    return order != 0 ? order : order_of(a, b);
}

/* ---- One partition ---- */

static wsync_status list_regions(builder *self, uint32_t tensor, wsync_error *error) {
    const shard_map *map = self->map;
    const uint32_t *first = &self->made->first_reference[tensor];
    self->region_count = 0;
    for (uint32_t i = 0; i < first[1] - first[0]; i++) {
        uint32_t class_index = self->made->references[first[0] + i].class_index;
        const shard_map_name_list *name_list =
            &map->name_lists[map->classes[class_index].name_list];
        self->regions_seen += name_list->rank_count;
        if (self->regions_seen > SHARD_MAP_MAX_HOLDERS) {
            return error_set(error, WSYNC_ERR_INVALID,
                             "the different ways of dividing tensors have more than %d shards",
                             SHARD_MAP_MAX_HOLDERS);
        }
        if (!array_reserve(&self->regions, &self->region_capacity,
                           self->region_count + name_list->rank_count, sizeof(rank_region))) {
            return error_no_memory(error);
        }
        for (uint32_t rank = name_list->first_rank; rank != NO_RANK; rank = map->ranks[rank].next) {
            region part = shard_map_region(map, rank, class_index);
            if (region_elements(part) > 0) {
                self->regions[self->region_count++] = (rank_region){part, {rank, i}};
            }
        }
    }
    return WSYNC_OK;
}

/* Chooses the axis to sort cells along: the one on which the fewest regions cover the same
 * index. */
static int choose_axis(const builder *self, uint32_t tensor) {
    const manifest *tensors = &self->map->tensors;
    int chosen = 0;
    double least = 0;
    for (int axis = 0; self->region_count > 0 && axis < tensors->entries[tensor].ndim; axis++) {
        double depth = 0;
        for (size_t i = 0; i < self->region_count; i++) {
            depth += (double)self->regions[i].part.shape[axis];
        }
        depth /= (double)manifest_shape(tensors, tensor)[axis];
        if (axis == 0 || depth < least) {
            chosen = axis;
            least = depth;
        }
    }
    return chosen;
}

static int compare_regions(const void *left, const void *right, void *context) {
    const rank_region *a = left;
    const rank_region *b = right;
    int first = *(const int *)context;
    int order = order_of(begin_of(a->part, first), begin_of(b->part, first));
    for (int axis = 0; order == 0 && axis < a->part.ndim; axis++) {
        order = order_of(a->part.offset[axis], b->part.offset[axis]);
        order = order != 0 ? order : order_of(a->part.shape[axis], b->part.shape[axis]);
    }
    order = order != 0 ? order : order_of(a->holder.rank, b->holder.rank);
    return order != 0 ? order : order_of(a->holder.reference, b->holder.reference);
}

/* The regions are sorted, so duplicates are neighbours, and become one cell with several
 * holders. */
static void make_cells(const builder *self, partition *added) {
    partitions *made = self->made;
    int64_t reach = 0;
    for (size_t i = 0; i < self->region_count; i++) {
        const rank_region *next = &self->regions[i];
        if (i == 0 || !regions_equal(next[-1].part, next->part)) {
            reach = LARGER(reach, end_of(next->part, added->axis));
            made->cells[made->cell_count++] =
                (cell){next->part, reach, (uint32_t)made->holder_count, 0};
            added->cell_count++;
        } else if (next[-1].holder.rank == next->holder.rank) {
            continue;
        }
        made->cells[made->cell_count - 1].holder_count++;
        made->holders[made->holder_count++] = next->holder;
    }
}

static wsync_status refuse_overlap(const builder *self, uint32_t tensor, const cell *a,
                                   const cell *b, wsync_error *error) {
    const cell_holder *holders = self->made->holders;
    return error_set(error, WSYNC_ERR_MISMATCH,
                     "producer rank %u holds %s of %.300s and rank %u holds %s; shards may be "
                     "identical, but may not otherwise overlap",
                     holders[a->first_holder].rank, region_describe(a->part).text,
                     manifest_name(&self->map->tensors, tensor), holders[b->first_holder].rank,
                     region_describe(b->part).text);
}

static wsync_status check_disjoint(builder *self, uint32_t tensor, const partition *added,
                                   wsync_error *error) {
    const cell *end = self->made->cells + added->first_cell + added->cell_count;
    for (const cell *a = end - added->cell_count; a < end; a++) {
        int64_t limit = end_of(a->part, added->axis);
        for (const cell *b = a + 1; b < end && begin_of(b->part, added->axis) < limit; b++) {
            box shared;
            if (box_intersect(&shared, a->part, b->part) > 0) {
                return refuse_overlap(self, tensor, a, b, error);
            }
            self->comparisons++;
        }
        if (self->comparisons > SHARD_MAP_MAX_COMPARISONS) {
            return error_set(error, WSYNC_ERR_INVALID,
                             "%.300s is cut into too many shards side by side to check them",
                             manifest_name(&self->map->tensors, tensor));
        }
    }
    return WSYNC_OK;
}

static wsync_status add_partition(builder *self, uint32_t tensor, wsync_error *error) {
    partitions *made = self->made;
    TRY(list_regions(self, tensor, error));
    if (!array_reserve(&made->all, &made->capacity, made->count + 1, sizeof(partition)) ||
        !array_reserve(&made->cells, &made->cell_capacity,
                       made->cell_count + self->region_count + 1, sizeof(cell)) ||
        !array_reserve(&made->holders, &made->holder_capacity,
                       made->holder_count + self->region_count, sizeof(cell_holder))) {
        return error_no_memory(error);
    }
    partition *added = &made->all[made->count++];
    *added = (partition){choose_axis(self, tensor), (uint32_t)made->cell_count, 0};
    if (self->region_count > 1) {
        qsort_r(self->regions, self->region_count, sizeof(rank_region), compare_regions,
                &added->axis);
    }
    make_cells(self, added);
    return check_disjoint(self, tensor, added, error);
}

/* Sorting, unlike hashing, takes no longer for input that a peer has chosen. */
static wsync_status add_partitions(partitions *self, const shard_map *map, uint32_t *order,
                                   wsync_error *error) {
    size_t count = map->tensors.count;
    for (uint32_t tensor = 0; tensor < count; tensor++) {
        order[tensor] = tensor;
    }
    qsort_r(order, count, sizeof(*order), compare_tensors, self);
    builder work = {.made = self, .map = map};
    wsync_status status = WSYNC_OK;
    for (size_t i = 0; status == WSYNC_OK && i < count; i++) {
        if (i == 0 || compare_classes(self, order[i - 1], order[i]) != 0) {
            status = add_partition(&work, order[i], error);
        }
        self->of_tensor[order[i]] = (uint32_t)self->count - 1;
    }
    free(work.regions);
    return status;
}

wsync_status partitions_build(partitions *self, const shard_map *map, wsync_error *error) {
    partitions_destroy(self);
    size_t room = map->tensors.count + 1;
    self->of_tensor = calloc(room, sizeof(uint32_t));
    self->first_reference = calloc(room, sizeof(uint32_t));
    self->references = calloc(map->entry_count + 1, sizeof(reference));
    uint32_t *order = calloc(room, sizeof(*order));
    if (!self->of_tensor || !self->first_reference || !self->references || !order) {
        free(order);
        return error_no_memory(error);
    }
    list_references(self, map);
    wsync_status status = add_partitions(self, map, order, error);
    free(order);
    return status;
}

void partitions_destroy(partitions *self) {
    free(self->of_tensor);
    free(self->first_reference);
    free(self->references);
    free(self->all);
    free(self->cells);
    free(self->holders);
    *self = (partitions){0};
}

void partitions_search(const partitions *self, uint32_t tensor, region part, const cell **first,
                       const cell **end) {
    const partition *divided = &self->all[self->of_tensor[tensor]];
    const cell *low = self->cells + divided->first_cell;
    const cell *last = low + divided->cell_count;
    for (const cell *high = last; low < high;) {
        const cell *middle = low + (high - low) / 2;
        if (middle->reach <= begin_of(part, divided->axis)) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    *first = low;
    for (const cell *high = last; low < high;) {
        const cell *middle = low + (high - low) / 2;
        if (begin_of(middle->part, divided->axis) < end_of(part, divided->axis)) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    *end = low;
}

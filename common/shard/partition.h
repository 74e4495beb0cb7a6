/* How the ranks of a shard map divide each tensor: into disjoint cells, each with the ranks that
 * hold it.
 *
 * Tensors of the same classes are divided alike and share a partition, so a model has few. */
#ifndef COMMON_SHARD_PARTITION_H
#define COMMON_SHARD_PARTITION_H

#include "common/shard/shard_map_tables.h"

typedef struct cell_holder {
    uint32_t rank;
    uint32_t reference; /* which of the tensor's references the rank holds the cell as */
} cell_holder;

typedef struct cell {
    region part;   /* never empty */
    int64_t reach; /* the furthest end along the axis, of this cell and those before it */
    uint32_t first_holder;
    uint32_t holder_count; /* in the order of their ranks */
} cell;

typedef struct partition {
    int axis; /* along which the cells are sorted */
    uint32_t first_cell;
    uint32_t cell_count;
} partition;

/* An entry of a name list that names a tensor. */
typedef struct reference {
    uint32_t class_index; /* in the shard map */
    uint32_t entry;       /* in the name list, and so in its ranks' manifests */
} reference;

/* Starts zeroed. It points into the shard map. */
typedef struct partitions {
    uint32_t *of_tensor;       /* in `all` */
    uint32_t *first_reference; /* of each tensor, and then their count */
    reference *references;
    partition *all;
    cell *cells;
    cell_holder *holders;
    size_t count, cell_count, holder_count;
    size_t capacity, cell_capacity, holder_capacity;
} partitions;

/* Regions that overlap without being identical are WSYNC_ERR_MISMATCH. */
WSYNC_MUST_USE wsync_status partitions_build(partitions *self, const shard_map *map,
                                             wsync_error *error);
void partitions_destroy(partitions *self);

/* From *first up to *end are all the cells that may meet `part`. */
void partitions_search(const partitions *self, uint32_t tensor, region part, const cell **first,
                       const cell **end);

/* A region that owns its arrays. */
typedef struct box {
    int64_t offset[WSYNC_MAX_DIMS];
    int64_t shape[WSYNC_MAX_DIMS];
} box;

/* Gives the number of elements in both, and if there are any, their region. Both must lie in one
 * valid tensor. */
static inline int64_t box_intersect(box *self, region a, region b) {
    int64_t elements = 1;
    for (int axis = 0; axis < a.ndim && elements > 0; axis++) {
        int64_t end = SMALLER(a.offset[axis] + a.shape[axis], b.offset[axis] + b.shape[axis]);
        self->offset[axis] = LARGER(a.offset[axis], b.offset[axis]);
        self->shape[axis] = LARGER(end - self->offset[axis], 0);
        elements *= self->shape[axis];
    }
    return elements;
}

static inline int64_t region_elements(region part) {
    int64_t elements = 1;
    for (int axis = 0; axis < part.ndim; axis++) {
        elements *= part.shape[axis];
    }
    return elements;
}

#endif

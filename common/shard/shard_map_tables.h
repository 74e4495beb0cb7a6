/* The tables of a shard map. Only shard_map.c writes them.
 *
 * Ranks mostly hold the same names and differ in a few regions. So they share a name list, which
 * sorts its entries into classes of one dtype and whole shape, and each rank has one region for
 * each class. Nothing here grows as tensors times ranks. */
#ifndef COMMON_SHARD_SHARD_MAP_TABLES_H
#define COMMON_SHARD_SHARD_MAP_TABLES_H

#include "common/tensor/manifest.h"

/* These bound the memory and the time that a peer's shard map can take. */
enum {
    SHARD_MAP_MAX_ENTRIES = 1 << 22,    /* of all name lists */
    SHARD_MAP_MAX_REGIONS = 1 << 22,    /* of all ranks */
    SHARD_MAP_MAX_HOLDERS = 1 << 22,    /* of all partitions */
    SHARD_MAP_MAX_SHARDS = 1 << 29,     /* the entries of all ranks' manifests */
    SHARD_MAP_MAX_COMPARISONS = 1 << 27 /* of two regions, in the search for overlaps */
};

#define NO_RANK UINT32_MAX

typedef struct shard_map_rank_info {
    const char *endpoint; /* where the rank listens for consumers; see shard_map_endpoint */
    uint64_t host;        /* its identity_of_host */
    bool has_gpu;
    uint8_t gpu[16];
} shard_map_rank_info;

typedef struct shard_map_class {
    wsync_dtype dtype;
    int ndim;
    uint32_t name_list;
    size_t shape;  /* the whole one, in `dims` */
    size_t region; /* its offset and then its shape, from the start of a rank's regions */
} shard_map_class;

typedef struct shard_map_entry {
    uint32_t tensor;
    uint32_t class_index; /* in `classes` */
    uint32_t original;    /* in its name list; NO_TENSOR unless tied */
} shard_map_entry;

typedef struct shard_map_name_list {
    uint32_t first_class;
    uint32_t class_count;
    uint32_t first_entry;
    uint32_t entry_count;
    uint32_t first_rank;
    uint32_t last_rank;
    uint32_t rank_count;
    size_t region_dims; /* that each of its ranks has */
} shard_map_name_list;

typedef struct shard_map_rank {
    uint32_t name_list;
    uint32_t next; /* with the same name list, or NO_RANK */
    uint32_t region_count;
    size_t regions;  /* in `dims` */
    size_t endpoint; /* in `endpoints` */
} shard_map_rank;

/* Starts zeroed. Filling it again reuses its memory; a failure to do so leaves it empty. */
typedef struct shard_map {
    /* Whole tensors, in the order of tensor_order.h. Two are tied if they cover the same
     * regions, and every rank that lists the second ties it. */
    manifest tensors;
    size_t rank_count;
    shard_map_rank_info *rank_infos;

    shard_map_rank *ranks;
    shard_map_name_list *name_lists;
    shard_map_class *classes;
    shard_map_entry *entries;
    int64_t *dims;
    blob endpoints;
    size_t name_list_count, class_count, entry_count, dim_count, region_count;
    size_t info_capacity, rank_capacity, name_list_capacity, class_capacity, entry_capacity,
        dim_capacity;
    struct partitions *partitions;
} shard_map;

/* What a rank holds of the tensors of a class of its name list. */
static inline region shard_map_region(const shard_map *self, size_t rank, size_t class_index) {
    const shard_map_class *kind = &self->classes[class_index];
    const int64_t *offset = self->dims + self->ranks[rank].regions + kind->region;
    return (region){kind->ndim, offset, offset + kind->ndim};
}

#endif

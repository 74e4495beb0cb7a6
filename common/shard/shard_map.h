/* Who holds what: the manifests of all ranks of a producer, checked against each other.
 *
 * Ranks mostly hold the same names and differ in a few regions. So they share a catalog, which
 * sorts its entries into classes of one dtype and whole shape, and each rank has one region for
 * each class. Nothing here grows as tensors times ranks. */
#ifndef COMMON_SHARD_SHARD_MAP_H
#define COMMON_SHARD_SHARD_MAP_H

#include "common/settings/settings.h"
#include "common/tensor/manifest.h"

/* These bound the memory and the time that a peer's shard map can take. */
enum {
    SHARD_MAP_MAX_ENTRIES = 1 << 22,    /* of all catalogs */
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
    uint32_t catalog;
    size_t shape;  /* the whole one, in `dims` */
    size_t region; /* its offset and then its shape, from the start of a rank's regions */
} shard_map_class;

typedef struct shard_map_entry {
    uint32_t tensor;
    uint32_t class_index; /* in `classes` */
    uint32_t holder;      /* in its catalog; NO_TENSOR unless tied */
} shard_map_entry;

typedef struct shard_map_catalog {
    uint32_t first_class;
    uint32_t class_count;
    uint32_t first_entry;
    uint32_t entry_count;
    uint32_t first_rank;
    uint32_t last_rank;
    uint32_t rank_count;
    size_t region_dims; /* that each of its ranks has */
} shard_map_catalog;

typedef struct shard_map_rank {
    uint32_t catalog;
    uint32_t next; /* with the same catalog, or NO_RANK */
    uint32_t region_count;
    size_t regions;  /* in `dims` */
    size_t endpoint; /* in `endpoints` */
} shard_map_rank;

/* Starts zeroed. Filling it again reuses its memory; a failure to do so leaves it empty. */
typedef struct shard_map {
    /* Whole tensors, as they first appear from rank 0 on. Two are tied if they cover the same
     * regions, and every rank that lists the second ties it. */
    manifest tensors;
    size_t rank_count;
    shard_map_rank_info *cards;

    shard_map_rank *ranks;
    shard_map_catalog *catalogs;
    shard_map_class *classes;
    shard_map_entry *entries;
    int64_t *dims;
    blob endpoints;
    size_t catalog_count, class_count, entry_count, dim_count, region_count;
    size_t card_capacity, rank_capacity, catalog_capacity, class_capacity, entry_capacity,
        dim_capacity;
    struct partitions *partitions;
} shard_map;

/* Of one producer, whose card is blank. If `held` has no shards, `tensors` has the same indices. */
WSYNC_MUST_USE wsync_status shard_map_of_manifest(shard_map *self, const manifest *held,
                                                  wsync_error *error);

/* Replaces `held` with exactly that rank's manifest, with the same indices. */
WSYNC_MUST_USE wsync_status shard_map_holdings(const shard_map *self, size_t rank, manifest *held,
                                               wsync_error *error);

/* Where to connect to a rank, for one who reached rank 0 at `first`. A card whose host is * means
 * rank 0's host, by whatever address that was reached. */
void shard_map_endpoint(const shard_map *self, size_t rank, const char *first,
                        char endpoint[SETTINGS_TEXT_BYTES]);

void shard_map_clear(shard_map *self);
void shard_map_destroy(shard_map *self);

/* Building, for decoders; the arguments may come from a peer. Each rank is followed by the classes
 * and entries of its catalog, unless it is `like` an earlier rank, and then by its regions. */
WSYNC_MUST_USE wsync_status shard_map_add_rank(shard_map *self, shard_map_rank_info card,
                                               span endpoint, uint32_t like, wsync_error *error);
WSYNC_MUST_USE wsync_status shard_map_add_class(shard_map *self, wsync_dtype dtype, int ndim,
                                                const int64_t *shape, wsync_error *error);
WSYNC_MUST_USE wsync_status shard_map_add_entry(shard_map *self, span name, uint32_t class_index,
                                                uint32_t holder, wsync_error *error);
WSYNC_MUST_USE wsync_status shard_map_add_region(shard_map *self, region part, wsync_error *error);
/* Regions that overlap without being identical are WSYNC_ERR_MISMATCH. */
WSYNC_MUST_USE wsync_status shard_map_finish(shard_map *self, wsync_error *error);

/* What a rank holds of the tensors of a class of its catalog. */
static inline region shard_map_region(const shard_map *self, size_t rank, size_t class_index) {
    const shard_map_class *kind = &self->classes[class_index];
    const int64_t *offset = self->dims + self->ranks[rank].regions + kind->region;
    return (region){kind->ndim, offset, offset + kind->ndim};
}

#endif

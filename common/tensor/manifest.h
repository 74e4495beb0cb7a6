/* The names, dtypes and shapes of an update, in order, and where each tensor lies in its payload.
 * The payload is the bytes of all tensors, row-major and one after another, and is cut into
 * chunks. */
#ifndef COMMON_TENSOR_MANIFEST_H
#define COMMON_TENSOR_MANIFEST_H

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/tensor/region.h"

#define NO_TENSOR UINT32_MAX

typedef struct manifest_entry {
    size_t name;  /* in `names` */
    size_t shape; /* in `dims`; for a shard, the whole shape and the offset follow */
    uint32_t name_size;
    int32_t ndim;
    wsync_dtype dtype;
    uint32_t original; /* the earlier entry whose bytes this tied name shares; else its own index */
    uint32_t next_tied; /* from an original, through every name tied to it, to NO_TENSOR */
    uint32_t next_part; /* from a name's first entry, through its other shards, to NO_TENSOR */
    bool is_shard;
    uint64_t offset; /* in the payload */
    uint64_t bytes;
} manifest_entry;

/* Starts zeroed. Adding may move names and shapes. */
typedef struct manifest {
    manifest_entry *entries;
    size_t count;
    size_t capacity;
    blob names;
    int64_t *dims;
    size_t dim_count;
    size_t dim_capacity;
    uint32_t *buckets; /* entry index + 1, by the name's hash */
    size_t bucket_count;
    bool has_shards;
    uint64_t bytes;         /* tied names count once */
    uint64_t payload_bytes; /* with the padding between tensors */
} manifest;

/* Checks everything, so the arguments may come from a peer. `original` is NO_TENSOR unless tied. */
WSYNC_MUST_USE wsync_status manifest_add(manifest *self, span name, wsync_dtype dtype, int ndim,
                                         const int64_t *shape, uint32_t original,
                                         wsync_error *error);

/* The same for a view that may be a shard; its data, device and strides are ignored. A name may
 * come again for further shards of its tensor. */
WSYNC_MUST_USE wsync_status manifest_add_view(manifest *self, span name, const wsync_view *view,
                                              uint32_t original, wsync_error *error);

/* Adds `part`, which the caller has found to lie within it, of entry `index` of `from`. It has no
 * name, and a manifest of such pieces cannot be searched. */
WSYNC_MUST_USE wsync_status manifest_add_piece(manifest *self, const manifest *from, size_t index,
                                               region part, wsync_error *error);

/* The name's first entry; NO_TENSOR if there is none. */
uint32_t manifest_find(const manifest *self, span name);

static inline const char *manifest_name(const manifest *self, size_t index) {
    return self->names.data + self->entries[index].name;
}

static inline span manifest_name_span(const manifest *self, size_t index) {
    return (span){manifest_name(self, index), self->entries[index].name_size};
}

static inline const int64_t *manifest_shape(const manifest *self, size_t index) {
    return self->dims + self->entries[index].shape;
}

static inline const int64_t *manifest_whole_shape(const manifest *self, size_t index) {
    const manifest_entry *entry = &self->entries[index];
    return manifest_shape(self, index) + (entry->is_shard ? entry->ndim : 0);
}

/* Where the entry lies in its whole tensor. */
static inline region manifest_region(const manifest *self, size_t index) {
    const manifest_entry *entry = &self->entries[index];
    const int64_t *shape = manifest_shape(self, index);
    return (region){entry->ndim, entry->is_shard ? shape + 2 * entry->ndim : region_start, shape};
}

/* A row-major host view with no data. */
wsync_view manifest_view(const manifest *self, size_t index);

bool manifests_equal(const manifest *a, const manifest *b);

/* Empties it and keeps its memory. */
void manifest_clear(manifest *self);
void manifest_destroy(manifest *self);

#endif

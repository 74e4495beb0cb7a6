/* The names, dtypes and shapes of an update, in order, and where each tensor lies in its stream:
 * the bytes of all tensors, row-major, one after another, which chunks are cut from. */
#ifndef COMMON_TENSOR_MANIFEST_H
#define COMMON_TENSOR_MANIFEST_H

#include "common/base/error.h"
#include "common/base/memory.h"

#define NO_TENSOR UINT32_MAX

typedef struct manifest_entry {
    size_t name;  /* in `names` */
    size_t shape; /* in `dims` */
    uint32_t name_size;
    int32_t ndim;
    wsync_dtype dtype;
    uint32_t holder; /* the earlier entry whose bytes this tied name shares; else its own index */
    uint32_t next_tied; /* from a holder, through every name tied to it, to NO_TENSOR */
    uint64_t offset;    /* in the stream */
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
    uint64_t bytes;        /* tied names count once */
    uint64_t stream_bytes; /* with the padding between tensors */
} manifest;

/* Checks everything, so the arguments may come from a peer. `holder` is NO_TENSOR unless tied. */
WSYNC_MUST_USE wsync_status manifest_add(manifest *self, span name, wsync_dtype dtype, int ndim,
                                         const int64_t *shape, uint32_t holder, wsync_error *error);

/* NO_TENSOR if there is none. */
uint32_t manifest_find(const manifest *self, span name);

static inline const char *manifest_name(const manifest *self, size_t index) {
    return self->names.data + self->entries[index].name;
}

static inline const int64_t *manifest_shape(const manifest *self, size_t index) {
    return self->dims + self->entries[index].shape;
}

/* A row-major host view with no data. */
wsync_view manifest_view(const manifest *self, size_t index);

/* Empties it and keeps its memory. */
void manifest_clear(manifest *self);
void manifest_destroy(manifest *self);

#endif

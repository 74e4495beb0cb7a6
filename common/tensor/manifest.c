#include "common/tensor/manifest.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "common/tensor/dtype.h"
#include "common/tensor/view.h"

#define MAX_STREAM_BYTES (UINT64_C(1) << 60)

/* FNV-1a. */
static size_t hash_name(span name) {
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (size_t i = 0; i < name.size; i++) {
        hash = (hash ^ (uint8_t)name.data[i]) * UINT64_C(0x100000001b3);
    }
    return (size_t)(hash ^ (hash >> 32));
}

static span name_of(const manifest *self, size_t index) {
    return (span){manifest_name(self, index), self->entries[index].name_size};
}

/* The bucket that holds `name`, or the empty one where it belongs. */
static uint32_t *bucket_of(const manifest *self, span name) {
    size_t mask = self->bucket_count - 1;
    size_t at = hash_name(name) & mask;
    while (self->buckets[at] != 0 && !span_equals(name_of(self, self->buckets[at] - 1), name)) {
        at = (at + 1) & mask;
    }
    return &self->buckets[at];
}

static bool reserve_bucket(manifest *self) {
    if (self->count * 2 < self->bucket_count) {
        return true;
    }
    size_t count = LARGER(self->bucket_count * 4, 64);
    uint32_t *buckets = calloc(count, sizeof(*buckets));
    if (buckets == NULL) {
        return false;
    }
    free(self->buckets);
    self->buckets = buckets;
    self->bucket_count = count;
    for (size_t i = 0; i < self->count; i++) {
        *bucket_of(self, name_of(self, i)) = (uint32_t)i + 1;
    }
    return true;
}

static wsync_status check_name(const manifest *self, span name, wsync_error *error) {
    if (self->count >= WSYNC_MAX_TENSORS) {
        return error_set(error, WSYNC_ERR_INVALID, "more than %d tensors", WSYNC_MAX_TENSORS);
    }
    if (name.size > WSYNC_MAX_NAME_BYTES) {
        return error_set(error, WSYNC_ERR_INVALID, "the name %.60s... is longer than %d bytes",
                         name.data, WSYNC_MAX_NAME_BYTES);
    }
    if (!text_is_utf8(name.data, name.size)) {
        return error_set(error, WSYNC_ERR_INVALID, "the name %.*s is not UTF-8", (int)name.size,
                         name.data);
    }
    return WSYNC_OK;
}

/* Sets the entry's offset, size and holder. */
static wsync_status place(const manifest *self, manifest_entry *entry, const int64_t *shape,
                          uint32_t holder, wsync_error *error) {
    TRY(view_check_shape(entry->dtype, entry->ndim, shape, &entry->bytes, error));
    if (holder != NO_TENSOR) {
        const manifest_entry *first = holder < self->count ? &self->entries[holder] : NULL;
        if (first == NULL || first->holder != holder || first->dtype != entry->dtype ||
            !shapes_equal(first->ndim, manifest_shape(self, holder), entry->ndim, shape)) {
            return error_set(error, WSYNC_ERR_INVALID, "it is tied to a tensor that differs");
        }
        entry->holder = holder;
        entry->offset = first->offset;
        return WSYNC_OK;
    }
    /* 16 bytes lets the kernels use their widest accesses; 256 starts on a GPU's cache line. */
    uint64_t alignment = entry->bytes >= 4096 ? 256 : entry->bytes > 0 ? 16 : 1;
    entry->holder = (uint32_t)self->count;
    entry->offset = round_up(self->stream_bytes, alignment);
    if (entry->offset + entry->bytes > MAX_STREAM_BYTES) {
        return error_set(error, WSYNC_ERR_INVALID, "the tensors take more than 2^60 bytes");
    }
    return WSYNC_OK;
}

wsync_status manifest_add(manifest *self, span name, wsync_dtype dtype, int ndim,
                          const int64_t *shape, uint32_t holder, wsync_error *error) {
    TRY(check_name(self, name, error));
    manifest_entry entry = {.name = self->names.size,
                            .shape = self->dim_count,
                            .name_size = (uint32_t)name.size,
                            .ndim = ndim,
                            .dtype = dtype,
                            .next_tied = NO_TENSOR};
    wsync_status status = place(self, &entry, shape, holder, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "tensor %.*s", (int)name.size, name.data);
        return status;
    }
    if (!reserve_bucket(self) ||
        !array_reserve(&self->entries, &self->capacity, self->count + 1, sizeof(entry)) ||
        !array_reserve(&self->dims, &self->dim_capacity, self->dim_count + (size_t)ndim + 1,
                       sizeof(*self->dims))) {
        return error_no_memory(error);
    }
    uint32_t *bucket = bucket_of(self, name);
    if (*bucket != 0) {
        return error_set(error, WSYNC_ERR_INVALID, "the name %.*s is given twice", (int)name.size,
                         name.data);
    }
    if (!blob_append(&self->names, name.data, name.size) || !blob_append(&self->names, "", 1)) {
        return error_no_memory(error);
    }
    for (int axis = 0; axis < ndim; axis++) {
        self->dims[self->dim_count++] = shape[axis];
    }
    if (holder != NO_TENSOR) {
        entry.next_tied = self->entries[holder].next_tied;
        self->entries[holder].next_tied = (uint32_t)self->count;
    } else {
        self->bytes += entry.bytes;
        self->stream_bytes = entry.offset + entry.bytes;
    }
    self->entries[self->count++] = entry;
    *bucket = (uint32_t)self->count;
    return WSYNC_OK;
}

uint32_t manifest_find(const manifest *self, span name) {
    return self->count == 0 ? NO_TENSOR : *bucket_of(self, name) - 1;
}

wsync_view manifest_view(const manifest *self, size_t index) {
    return (wsync_view){.struct_size = sizeof(wsync_view),
                        .name = manifest_name(self, index),
                        .dtype = self->entries[index].dtype,
                        .ndim = self->entries[index].ndim,
                        .shape = manifest_shape(self, index)};
}

void manifest_clear(manifest *self) {
    if (self->count > 0) {
        memset(self->buckets, 0, self->bucket_count * sizeof(*self->buckets));
    }
    self->count = 0;
    self->names.size = 0;
    self->dim_count = 0;
    self->bytes = 0;
    self->stream_bytes = 0;
}

void manifest_destroy(manifest *self) {
    free(self->entries);
    free(self->dims);
    free(self->buckets);
    blob_destroy(&self->names);
    *self = (manifest){0};
}

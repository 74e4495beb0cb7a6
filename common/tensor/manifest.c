#include "common/tensor/manifest.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "common/tensor/dtype.h"
#include "common/tensor/view.h"

#define MAX_PAYLOAD_BYTES (UINT64_C(1) << 60)

/* Eight bytes at a time, since hashing names is much of the time that a first update takes. */
static uint64_t hash_of_name(span name) {
    uint64_t hash = name.size;
    uint64_t word = 0;
    if (name.size < sizeof(word)) {
        return hash_mix(span_hash(name));
    }
    for (size_t at = 0; at + sizeof(word) < name.size; at += sizeof(word)) {
        memcpy(&word, name.data + at, sizeof(word));
        hash = hash_mix(hash) ^ word;
    }
    memcpy(&word, name.data + name.size - sizeof(word), sizeof(word));
    return hash_mix(hash_mix(hash) ^ word);
}

/* The bucket that holds `name`, or the empty one where it belongs. */
static uint32_t *bucket_of(const manifest *self, span name) {
    size_t mask = self->bucket_count - 1;
    size_t at = (size_t)hash_of_name(name) & mask;
    while (self->buckets[at] != 0 &&
           !span_equals(manifest_name_span(self, self->buckets[at] - 1), name)) {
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
        uint32_t *bucket = bucket_of(self, manifest_name_span(self, i));
        *bucket = *bucket != 0 ? *bucket : (uint32_t)i + 1;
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

static bool is_same_part(const manifest *self, size_t index, const wsync_view *view) {
    return self->entries[index].dtype == view->dtype &&
           regions_equal(manifest_region(self, index), region_of_view(view)) &&
           shapes_equal(view->ndim, manifest_whole_shape(self, index), view->ndim,
                        view_whole_shape(view));
}

/* Fills in all but the entry's name, and makes room for it. */
static wsync_status place(manifest *self, manifest_entry *entry, const wsync_view *view,
                          uint32_t original, wsync_error *error) {
    *entry = (manifest_entry){.shape = self->dim_count,
                              .ndim = view->ndim,
                              .dtype = view->dtype,
                              .original = original,
                              .next_tied = NO_TENSOR,
                              .next_part = NO_TENSOR};
    TRY(view_check_shape(view->dtype, view->ndim, view->shape, &entry->bytes, error));
    entry->is_shard = view_is_shard(view);
    if (!array_reserve(&self->entries, &self->capacity, self->count + 1, sizeof(*entry)) ||
        !array_reserve(&self->dims, &self->dim_capacity,
                       self->dim_count + 3 * (size_t)view->ndim + 1, sizeof(*self->dims))) {
        return error_no_memory(error);
    }
    if (original != NO_TENSOR) {
        if (original >= self->count || self->entries[original].original != original ||
            !is_same_part(self, original, view)) {
            return error_set(error, WSYNC_ERR_INVALID, "it is tied to a tensor that differs");
        }
        entry->offset = self->entries[original].offset;
        return WSYNC_OK;
    }
    /* 16 bytes lets the kernels use their widest accesses; 256 starts on a GPU's cache line. */
    uint64_t alignment = entry->bytes >= 4096 ? 256 : entry->bytes > 0 ? 16 : 1;
    entry->original = (uint32_t)self->count;
    entry->offset = round_up(self->payload_bytes, alignment);
    if (entry->offset + entry->bytes > MAX_PAYLOAD_BYTES) {
        return error_set(error, WSYNC_ERR_INVALID, "the tensors take more than 2^60 bytes");
    }
    return WSYNC_OK;
}

static void append(manifest *self, manifest_entry entry, const wsync_view *view) {
    const int64_t *dims[] = {view->shape, view_whole_shape(view), region_of_view(view).offset};
    for (size_t i = 0; i < (entry.is_shard ? COUNT_OF(dims) : 1); i++) {
        for (int axis = 0; axis < view->ndim; axis++) {
            self->dims[self->dim_count++] = dims[i][axis];
        }
    }
    if (entry.original != self->count) {
        entry.next_tied = self->entries[entry.original].next_tied;
        self->entries[entry.original].next_tied = (uint32_t)self->count;
    } else {
        self->bytes += entry.bytes;
        self->payload_bytes = entry.offset + entry.bytes;
    }
    self->has_shards = self->has_shards || entry.is_shard;
    self->entries[self->count++] = entry;
}

static wsync_status check_repeat(const manifest *self, uint32_t first, const wsync_view *view,
                                 wsync_error *error) {
    wsync_view earlier = manifest_view(self, first);
    if (!self->entries[first].is_shard && !view_is_shard(view)) {
        return error_set(error, WSYNC_ERR_INVALID, "the name %s is given twice", earlier.name);
    }
    if (earlier.dtype != view->dtype || !shapes_equal(earlier.ndim, view_whole_shape(&earlier),
                                                      view->ndim, view_whole_shape(view))) {
        return error_set(error, WSYNC_ERR_INVALID, "%.300s is given as a shard of %s and of %s",
                         earlier.name, view_describe_whole(&earlier).text,
                         view_describe_whole(view).text);
    }
    return WSYNC_OK;
}

wsync_status manifest_add_view(manifest *self, span name, const wsync_view *view, uint32_t original,
                               wsync_error *error) {
    TRY(check_name(self, name, error));
    manifest_entry entry;
    wsync_status status = view_check_place(view, error);
    status = status == WSYNC_OK ? place(self, &entry, view, original, error) : status;
    if (status != WSYNC_OK) {
        error_add_context(error, "tensor %.*s", (int)name.size, name.data);
        return status;
    }
    if (!reserve_bucket(self)) {
        return error_no_memory(error);
    }
    uint32_t *bucket = bucket_of(self, name);
    entry.name_size = (uint32_t)name.size;
    if (*bucket != 0) {
        manifest_entry *first = &self->entries[*bucket - 1];
        TRY(check_repeat(self, *bucket - 1, view, error));
        entry.name = first->name;
        entry.next_part = first->next_part;
        first->next_part = (uint32_t)self->count;
    } else {
        entry.name = self->names.size;
        if (!blob_append(&self->names, name.data, name.size) || !blob_append(&self->names, "", 1)) {
            return error_no_memory(error);
        }
        *bucket = (uint32_t)self->count + 1;
    }
    append(self, entry, view);
    return WSYNC_OK;
}

wsync_status manifest_add(manifest *self, span name, wsync_dtype dtype, int ndim,
                          const int64_t *shape, uint32_t original, wsync_error *error) {
    wsync_view view = {.dtype = dtype, .ndim = ndim, .shape = shape};
    return manifest_add_view(self, name, &view, original, error);
}

wsync_status manifest_add_piece(manifest *self, const manifest *from, size_t index, region part,
                                wsync_error *error) {
    if (self->count >= WSYNC_MAX_TENSORS) {
        return error_set(error, WSYNC_ERR_INVALID, "more than %d pieces from one producer",
                         WSYNC_MAX_TENSORS);
    }
    wsync_view view = {.dtype = from->entries[index].dtype,
                       .ndim = part.ndim,
                       .shape = part.shape,
                       .global_shape = manifest_whole_shape(from, index),
                       .offset = part.offset};
    manifest_entry entry;
    TRY(place(self, &entry, &view, NO_TENSOR, error));
    if (self->names.size == 0 && !blob_append(&self->names, "", 1)) {
        return error_no_memory(error);
    }
    append(self, entry, &view);
    return WSYNC_OK;
}

uint32_t manifest_find(const manifest *self, span name) {
    return self->bucket_count == 0 ? NO_TENSOR : *bucket_of(self, name) - 1;
}

wsync_view manifest_view(const manifest *self, size_t index) {
    const manifest_entry *entry = &self->entries[index];
    return (wsync_view){.struct_size = sizeof(wsync_view),
                        .name = manifest_name(self, index),
                        .dtype = entry->dtype,
                        .ndim = entry->ndim,
                        .shape = manifest_shape(self, index),
                        .global_shape = entry->is_shard ? manifest_whole_shape(self, index) : NULL,
                        .offset = entry->is_shard ? manifest_region(self, index).offset : NULL};
}

bool manifests_equal(const manifest *a, const manifest *b) {
    bool equal = a->count == b->count;
    for (size_t i = 0; equal && i < a->count; i++) {
        wsync_view other = manifest_view(b, i);
        equal = a->entries[i].original == b->entries[i].original && is_same_part(a, i, &other) &&
                span_equals(manifest_name_span(a, i), manifest_name_span(b, i));
    }
    return equal;
}

void manifest_clear(manifest *self) {
    if (self->count > 0 && self->buckets != NULL) {
        memset(self->buckets, 0, self->bucket_count * sizeof(*self->buckets));
    }
    self->count = 0;
    self->has_shards = false;
    self->names.size = 0;
    self->dim_count = 0;
    self->bytes = 0;
    self->payload_bytes = 0;
}

void manifest_destroy(manifest *self) {
    free(self->entries);
    free(self->dims);
    free(self->buckets);
    blob_destroy(&self->names);
    *self = (manifest){0};
}

#include "common/tensor/view_list.h"

#include <stdlib.h>

#include "common/tensor/view.h"

/* A caller that was built against a newer release may have a larger struct. */
static const wsync_view *view_at(const wsync_view *views, size_t index) {
    return (const wsync_view *)((const char *)views + index * views->struct_size);
}

static bool same_elements(const wsync_view *a, const wsync_view *b) {
    if (a->data != b->data || a->device != b->device || a->dtype != b->dtype ||
        !regions_equal(region_of_view(a), region_of_view(b)) ||
        !shapes_equal(a->ndim, view_whole_shape(a), b->ndim, view_whole_shape(b))) {
        return false;
    }
    if (a->strides == NULL || b->strides == NULL) {
        return strides_are_row_major(a->ndim, a->shape, a->strides ? a->strides : b->strides);
    }
    return shapes_equal(a->ndim, a->strides, b->ndim, b->strides);
}

/* Gives the first earlier view of the same elements, or NO_TENSOR. `buckets` is a hash table, keyed
 * by address, of view indices plus 1. */
static uint32_t find_holder(const wsync_view *views, size_t index, uint32_t *buckets, size_t mask) {
    const wsync_view *view = view_at(views, index);
    if (view->data == NULL) {
        return NO_TENSOR;
    }
    size_t at = (size_t)(((uintptr_t)view->data * UINT64_C(0x9e3779b97f4a7c15)) >> 32) & mask;
    for (; buckets[at] != 0; at = (at + 1) & mask) {
        if (same_elements(view_at(views, buckets[at] - 1), view)) {
            return buckets[at] - 1;
        }
    }
    buckets[at] = (uint32_t)index + 1;
    return NO_TENSOR;
}

static wsync_status note_device(view_list *self, const wsync_view *view, wsync_error *error) {
    if (view->device == WSYNC_CPU || view->device == self->gpu) {
        return WSYNC_OK;
    }
    if (self->gpu != WSYNC_CPU) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "tensor %s is on cuda:%d, but others are on cuda:%d; a producer or "
                         "consumer works with one GPU",
                         view->name, WSYNC_CUDA_ORDINAL(view->device),
                         WSYNC_CUDA_ORDINAL(self->gpu));
    }
    self->gpu = view->device;
    return WSYNC_OK;
}

static wsync_status describe(view_list *self, const wsync_view *views, size_t count,
                             bool needs_data, uint32_t *buckets, size_t mask, wsync_error *error) {
    for (size_t i = 0; i < count; i++) {
        const wsync_view *view = view_at(views, i);
        TRY(view_check(view, needs_data, error));
        uint64_t bytes = 0;
        TRY(view_check_shape(view->dtype, view->ndim, view->shape, &bytes, error));
        uint32_t original = NO_TENSOR;
        if (bytes > 0) {
            TRY(note_device(self, view, error));
            original = find_holder(views, i, buckets, mask);
        }
        self->has_ties = self->has_ties || original != NO_TENSOR;
        TRY(manifest_add_view(&self->described, span_of_text(view->name), view, original, error));
    }
    return WSYNC_OK;
}

static wsync_status copy_views(view_list *self, const wsync_view *views, wsync_error *error) {
    self->views = calloc(self->described.count + 1, sizeof(*self->views));
    self->strides = calloc(self->described.dim_count + 1, sizeof(*self->strides));
    if (self->views == NULL || self->strides == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < self->described.count; i++) {
        const wsync_view *view = view_at(views, i);
        wsync_view *copy = &self->views[i];
        *copy = manifest_view(&self->described, i);
        copy->data = view->data;
        copy->device = view->device;
        if (!strides_are_row_major(view->ndim, view->shape, view->strides)) {
            copy->strides = memcpy(self->strides + self->described.entries[i].shape, view->strides,
                                   (size_t)view->ndim * sizeof(*view->strides));
        }
    }
    return WSYNC_OK;
}

wsync_status view_list_create(view_list *self, const wsync_view *views, size_t count,
                              bool needs_data, wsync_error *error) {
    if (count > WSYNC_MAX_TENSORS) {
        return error_set(error, WSYNC_ERR_INVALID, "%zu tensors; the limit is %d", count,
                         WSYNC_MAX_TENSORS);
    }
    if (count > 0) {
        TRY(view_check(views, needs_data, error));
    }
    size_t bucket_count = 2;
    while (bucket_count < 2 * count) {
        bucket_count *= 2;
    }
    uint32_t *buckets = calloc(bucket_count, sizeof(*buckets));
    if (buckets == NULL) {
        return error_no_memory(error);
    }
    wsync_status status =
        describe(self, views, count, needs_data, buckets, bucket_count - 1, error);
    free(buckets);
    if (status == WSYNC_OK) {
        status = copy_views(self, views, error);
    }
    if (status != WSYNC_OK) {
        view_list_destroy(self);
    }
    return status;
}

bool view_list_equals(const view_list *self, const wsync_view *views, size_t count) {
    if (self->views == NULL || count != self->described.count ||
        (count > 0 && (views == NULL || views->struct_size < sizeof(wsync_view)))) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        const wsync_view *view = view_at(views, i);
        if (view->name == NULL || (view->shape == NULL && view->ndim != 0) ||
            !same_elements(&self->views[i], view) || strcmp(self->views[i].name, view->name) != 0) {
            return false;
        }
    }
    return true;
}

uint32_t view_list_first_on_host(const view_list *self) {
    for (uint32_t i = 0; i < self->described.count; i++) {
        if (self->views[i].device == WSYNC_CPU && self->described.entries[i].bytes > 0) {
            return i;
        }
    }
    return NO_TENSOR;
}

void view_list_destroy(view_list *self) {
    manifest_destroy(&self->described);
    free(self->views);
    free(self->strides);
    *self = (view_list){0};
}

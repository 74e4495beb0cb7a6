#include "common/transport/direct/tensor_memory.h"

#include <stdlib.h>

#include "common/tensor/view.h"

typedef struct address_range {
    const char *begin;
    const char *end;
} address_range;

/* The producer has checked that the extent of each view is in range. */
static address_range range_of(const wsync_view *view) {
    int64_t low = 0;
    int64_t high = 0;
    (void)view_extent(view, &low, &high);
    return (address_range){(const char *)view->data + low, (const char *)view->data + high};
}

static const char *end_of(const device_allocation *allocation) {
    return (const char *)allocation->base + allocation->size;
}

/* ---- Finding the allocations ---- */

/* Until the tensors are placed, `offset` holds the lowest address of each. */
static int by_offset(const void *a, const void *b) {
    uint64_t first = ((const placed_tensor *)a)->offset;
    uint64_t second = ((const placed_tensor *)b)->offset;
    return (first > second) - (first < second);
}

static wsync_status add_allocation(tensor_memory *self, wsync_device gpu, const char *address,
                                   wsync_error *error) {
    if (!array_reserve(&self->allocations, &self->allocation_capacity, self->allocation_count + 1,
                       sizeof(device_allocation))) {
        return error_no_memory(error);
    }
    device_allocation *added = &self->allocations[self->allocation_count];
    TRY(device_gpus()->find_allocation(gpu, address, added, error));
    self->has_pages |= added->is_page;
    self->allocation_count++;
    return WSYNC_OK;
}

/* Views come in order of their lowest address. *first becomes the allocation that holds that. */
static wsync_status cover(tensor_memory *self, wsync_device gpu, const wsync_view *view,
                          size_t *first, wsync_error *error) {
    if (view->device == WSYNC_CPU) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "it is in host memory");
    }
    address_range bytes = range_of(view);
    while (*first < self->allocation_count && end_of(&self->allocations[*first]) <= bytes.begin) {
        ++*first;
    }
    TRY(*first == self->allocation_count ? add_allocation(self, gpu, bytes.begin, error)
                                         : WSYNC_OK);
    for (size_t last = self->allocation_count - 1; end_of(&self->allocations[last]) < bytes.end;
         last++) {
        TRY(add_allocation(self, gpu, end_of(&self->allocations[last]), error));
        if (!self->allocations[last].is_page || !self->allocations[last + 1].is_page) {
            return error_set(error, WSYNC_ERR_TRANSPORT, "it spans more than one allocation");
        }
    }
    return WSYNC_OK;
}

/* Each tensor's `buffer` becomes the index of its first allocation. */
static wsync_status cover_all(tensor_memory *self, wsync_device gpu, placed_tensor *tensors,
                              size_t count, wsync_error *error) {
    for (size_t i = 0; i < count; i++) {
        tensors[i].offset = (uintptr_t)range_of(tensors[i].view).begin;
    }
    qsort(tensors, count, sizeof(*tensors), by_offset);
    size_t first = 0;
    for (size_t i = 0; i < count; i++) {
        wsync_status status = cover(self, gpu, tensors[i].view, &first, error);
        if (status != WSYNC_OK) {
            error_add_context(error, "tensor %s cannot be shared", tensors[i].view->name);
            return status;
        }
        tensors[i].buffer = first;
    }
    return WSYNC_OK;
}

/* ---- Sharing them ---- */

/* The pages' buffer comes first, and then one for each other allocation. */
static void place(const tensor_memory *self, placed_tensor *tensors, size_t count) {
    uint64_t next_buffer = self->has_pages;
    uint64_t pages_bytes = 0;
    size_t next = 0;
    for (size_t i = 0; i < self->allocation_count; i++) {
        const device_allocation *holder = &self->allocations[i];
        for (; next < count && tensors[next].buffer == i; next++) {
            uint64_t within = (uintptr_t)tensors[next].view->data - (uintptr_t)holder->base;
            tensors[next].buffer = holder->is_page ? 0 : next_buffer;
            tensors[next].offset = holder->is_page ? pages_bytes + within : within;
        }
        pages_bytes += holder->is_page ? holder->size : 0;
        next_buffer += !holder->is_page;
    }
}

static size_t pick(const tensor_memory *self, bool pages, device_allocation *picked) {
    size_t count = 0;
    for (size_t i = 0; i < self->allocation_count; i++) {
        if (self->allocations[i].is_page == pages) {
            picked[count++] = self->allocations[i];
        }
    }
    return count;
}

/* `picked` has room for all the allocations. */
static wsync_status adopt_all(tensor_memory *self, wsync_device gpu, device_allocation *picked,
                              int64_t timeout, wsync_error *error) {
    if (self->has_pages) {
        size_t pages = pick(self, true, picked);
        TRY(shared_buffer_adopt_pages(self->buffers, gpu, picked, pages, timeout, error));
    }
    size_t others = pick(self, false, picked);
    self->buffer_count = self->has_pages + others;
    for (size_t i = 0; i < others; i++) {
        TRY(shared_buffer_adopt(&self->buffers[self->has_pages + i], gpu, &picked[i], error));
    }
    return WSYNC_OK;
}

wsync_status tensor_memory_share(tensor_memory *self, wsync_device gpu, placed_tensor *tensors,
                                 size_t count, int64_t timeout, wsync_error *error) {
    TRY(cover_all(self, gpu, tensors, count, error));
    place(self, tensors, count);
    self->buffers = calloc(self->allocation_count + 1, sizeof(*self->buffers));
    device_allocation *picked = calloc(self->allocation_count + 1, sizeof(*picked));
    wsync_status status = self->buffers != NULL && picked != NULL
                              ? adopt_all(self, gpu, picked, timeout, error)
                              : error_no_memory(error);
    free(picked);
    return status;
}

/* The driver opens one handle at a time, so more threads would gain nothing. */
wsync_status tensor_memory_open(tensor_memory *self, const span *tickets, size_t count, mapper user,
                                wsync_error *error) {
    self->buffers = calloc(count + 1, sizeof(*self->buffers));
    if (self->buffers == NULL) {
        return error_no_memory(error);
    }
    self->buffer_count = count;
    for (size_t i = 0; i < count; i++) {
        TRY(shared_buffer_open_for_reading(&self->buffers[i], tickets[i], user, error));
    }
    return WSYNC_OK;
}

void tensor_memory_close(tensor_memory *self) {
    allocation_watch_stop(self->watch);
    for (size_t i = 0; i < self->buffer_count; i++) {
        shared_buffer_close(&self->buffers[i]);
    }
    free(self->buffers);
    free(self->allocations);
}

/* ---- Noticing that they have gone ---- */

wsync_status tensor_memory_watch(tensor_memory *self, freed_callback on_freed, wsync_error *error) {
    return allocation_watch_start(&self->watch, self->allocations, self->allocation_count, on_freed,
                                  error);
}

bool tensor_memory_is_intact(const tensor_memory *self) {
    const gpu_backend *gpus = device_gpus();
    for (size_t i = 0; i < self->allocation_count; i++) {
        if (!gpus->is_live(&self->allocations[i])) {
            return false;
        }
    }
    return true;
}

wsync_status tensor_memory_check_present(wsync_device gpu, const wsync_view *view,
                                         wsync_error *error) {
    address_range left = range_of(view);
    for (device_allocation found; left.begin < left.end; left.begin = end_of(&found)) {
        wsync_error cause = WSYNC_ERROR_INIT;
        wsync_status status = device_gpus()->find_allocation(gpu, left.begin, &found, &cause);
        if (status != WSYNC_OK) {
            /* Memory that cannot be shared is there all the same. */
            return status == WSYNC_ERR_UNSUPPORTED ? WSYNC_OK : error_copy(error, &cause);
        }
    }
    return WSYNC_OK;
}

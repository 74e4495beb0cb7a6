/* The cuda-direct transport: consumers map the allocations that hold the producer's registered
 * tensors. There is no ring, and the whole update is one chunk.
 *
 * Its ticket is a run of maps: the counts, one map for each allocation, and one for each tensor. */
#include <stdlib.h>

#include "common/control/codec.h"
#include "common/tensor/dtype.h"
#include "common/tensor/view.h"
#include "common/transport/direct/direct_fp8.h"
#include "common/transport/transport.h"

struct tensor_mapping {
    wsync_device device;
    shared_buffer *buffers;
    size_t buffer_count;
    device_allocation *allocations; /* the producer's, one for each buffer */

    /* A consumer's. */
    wsync_view *sources; /* the producer's tensors, with no names or shapes */
    int64_t *strides;
    bool casts;
    void *scales; /* its own memory, for the tensors that it quantises */
};

typedef struct ticket_item {
    uint64_t allocations;
    uint64_t tensors;
    span buffer;
    uint64_t allocation;
    uint64_t offset;
    span dtype;
    codec_dims strides; /* empty for row-major */
} ticket_item;

static const codec_field item_fields[] = {
    CODEC_FIELD(ticket_item, allocation, CODEC_UINT),
    CODEC_FIELD(ticket_item, offset, CODEC_UINT),
    CODEC_FIELD(ticket_item, dtype, CODEC_TEXT),
    CODEC_FIELD(ticket_item, strides, CODEC_DIMS),
    CODEC_FIELD(ticket_item, buffer, CODEC_BYTES),
    CODEC_FIELD(ticket_item, tensors, CODEC_UINT),
    CODEC_FIELD(ticket_item, allocations, CODEC_UINT),
};
static const codec_schema item_schema = {item_fields, COUNT_OF(item_fields)};

/* Whether a view with elements, which starts at `offset`, lies within `size` bytes. */
static bool lies_within(const wsync_view *view, uint64_t offset, uint64_t size) {
    int64_t low = 0;
    int64_t high = 0;
    return view_extent(view, &low, &high) && offset <= size && (uint64_t)-low <= offset &&
           (uint64_t)high <= size - offset;
}

static int by_address(const void *a, const void *b) {
    uintptr_t first = (uintptr_t)(*(const wsync_view *const *)a)->data;
    uintptr_t second = (uintptr_t)(*(const wsync_view *const *)b)->data;
    return (first > second) - (first < second);
}

/* Views come in order of address, so only the last allocation can hold this one. */
static wsync_status adopt(tensor_mapping *self, const wsync_view *view, wsync_error *error) {
    if (view->device == WSYNC_CPU) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "it is in host memory");
    }
    device_allocation *found = &self->allocations[LARGER(self->buffer_count, 1) - 1];
    if ((uintptr_t)view->data - (uintptr_t)found->base >= found->size) {
        found = &self->allocations[self->buffer_count];
        TRY(device_gpus()->find_allocation(self->device, view->data, found, error));
        TRY(shared_buffer_adopt(&self->buffers[self->buffer_count], self->device, found, error));
        self->buffer_count++;
    }
    if (!lies_within(view, (uintptr_t)view->data - (uintptr_t)found->base, found->size)) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "it spans more than one allocation");
    }
    return WSYNC_OK;
}

static bool is_shared(const route_request *request, size_t index) {
    return request->sent->entries[index].bytes > 0 &&
           !direct_is_scales(request->held, request->sent, index);
}

/* `allocation_of` gets the index of each view's allocation. */
static wsync_status adopt_all(tensor_mapping *self, const route_request *request,
                              const wsync_view **order, uint32_t *allocation_of,
                              wsync_error *error) {
    size_t count = 0;
    for (size_t i = 0; i < request->sent->count; i++) {
        if (is_shared(request, i)) {
            order[count++] = &request->held[i];
        }
    }
    qsort((void *)order, count, sizeof(const wsync_view *), by_address);
    for (size_t i = 0; i < count; i++) {
        wsync_status status = adopt(self, order[i], error);
        if (status != WSYNC_OK) {
            error_add_context(error, "tensor %s cannot be shared", order[i]->name);
            return status;
        }
        allocation_of[order[i] - request->held] = (uint32_t)self->buffer_count - 1;
    }
    return WSYNC_OK;
}

static wsync_status write_ticket(const tensor_mapping *self, const route_request *request,
                                 const uint32_t *allocation_of, blob *ticket, wsync_error *error) {
    ticket_item counts = {.allocations = self->buffer_count, .tensors = request->sent->count};
    wsync_status status = codec_encode(&item_schema, &counts, ticket, error);
    blob buffer = {0};
    for (size_t i = 0; status == WSYNC_OK && i < self->buffer_count; i++) {
        buffer.size = 0;
        status = shared_buffer_ticket(&self->buffers[i], &buffer, error);
        if (status == WSYNC_OK) {
            ticket_item item = {.buffer = blob_span(&buffer)};
            status = codec_encode(&item_schema, &item, ticket, error);
        }
    }
    blob_destroy(&buffer);
    for (size_t i = 0; status == WSYNC_OK && i < request->sent->count; i++) {
        const wsync_view *view = &request->held[i];
        ticket_item item = {.dtype = span_of_text(wsync_dtype_name(view->dtype))};
        if (is_shared(request, i)) {
            item.allocation = allocation_of[i];
            item.offset =
                (uintptr_t)view->data - (uintptr_t)self->allocations[allocation_of[i]].base;
        }
        if (view->strides != NULL) {
            item.strides.count = view->ndim;
            memcpy(item.strides.values, view->strides, (size_t)view->ndim * sizeof(int64_t));
        }
        status = codec_encode(&item_schema, &item, ticket, error);
    }
    return status;
}

static wsync_status create(tensor_mapping **made, wsync_device gpu, wsync_error *error) {
    *made = calloc(1, sizeof(**made));
    if (*made == NULL) {
        return error_no_memory(error);
    }
    (*made)->device = gpu;
    return WSYNC_OK;
}

static void close_mapping(tensor_mapping *self) {
    for (size_t i = 0; i < self->buffer_count; i++) {
        shared_buffer_close(&self->buffers[i]);
    }
    if (self->scales != NULL) {
        device_ops_of(self->device)->release(self->device, self->scales);
    }
    free(self->buffers);
    free(self->allocations);
    free(self->sources);
    free(self->strides);
    free(self);
}

static wsync_status share(tensor_mapping **made, const route_request *request, blob *ticket,
                          wsync_error *error) {
    TRY(create(made, request->gpu, error));
    tensor_mapping *self = *made;
    size_t room = request->sent->count + 1;
    self->buffers = calloc(room, sizeof(*self->buffers));
    self->allocations = calloc(room, sizeof(*self->allocations));
    const wsync_view **order = (const wsync_view **)calloc(room, sizeof(const wsync_view *));
    uint32_t *allocation_of = calloc(room, sizeof(*allocation_of));
    wsync_status status = self->buffers && self->allocations && order && allocation_of
                              ? adopt_all(self, request, order, allocation_of, error)
                              : error_no_memory(error);
    if (status == WSYNC_OK) {
        status = write_ticket(self, request, allocation_of, ticket, error);
    }
    free((void *)order);
    free(allocation_of);
    return status;
}

static wsync_status read_source(tensor_mapping *self, const manifest *tensors, size_t index,
                                const ticket_item *item, wsync_error *error) {
    const manifest_entry *entry = &tensors->entries[index];
    wsync_view source = manifest_view(tensors, index);
    source.dtype = dtype_from_name(item->dtype);
    source.device = self->device;
    bool is_cast = source.dtype != entry->dtype;
    bool is_scales = direct_is_scales(self->sources, tensors, index);
    bool converts = blocks_are_made(source.dtype, entry->dtype) ? direct_fp8_fits(tensors, index)
                                                                : dtype_is_castable(entry->dtype);
    bool valid = is_scales ? !is_cast && item->strides.count == 0
                           : !is_cast || (dtype_is_castable(source.dtype) && converts);
    if (item->strides.count > 0) {
        valid = valid && item->strides.count == entry->ndim && wsync_dtype_bits(source.dtype) >= 8;
        source.strides = memcpy(self->strides + entry->shape, item->strides.values,
                                (size_t)entry->ndim * sizeof(int64_t));
    }
    if (valid && entry->bytes > 0 && !is_scales) {
        valid = item->allocation < self->buffer_count &&
                lies_within(&source, item->offset, self->buffers[item->allocation].size);
        source.data = valid ? (char *)self->buffers[item->allocation].data + item->offset : NULL;
    }
    if (!valid) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "tensor %s is not where the producer says",
                         source.name);
    }
    /* The route may outlive this copy of the manifest. */
    source.name = NULL;
    source.shape = source.global_shape = source.offset = NULL;
    self->sources[index] = source;
    self->casts = self->casts || is_cast;
    return WSYNC_OK;
}

static wsync_status open_mapping(tensor_mapping **made, span ticket, const manifest *tensors,
                                 wsync_device gpu, wsync_error *error) {
    ticket_item item;
    TRY(codec_decode_next(&item_schema, &ticket, &item, error));
    if (item.tensors != tensors->count || item.allocations > tensors->count) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the route does not fit the manifest");
    }
    TRY(create(made, gpu, error));
    tensor_mapping *self = *made;
    size_t allocations = item.allocations;
    self->buffers = calloc(allocations + 1, sizeof(*self->buffers));
    self->sources = calloc(tensors->count + 1, sizeof(*self->sources));
    self->strides = calloc(tensors->dim_count + 1, sizeof(*self->strides));
    if (self->buffers == NULL || self->sources == NULL || self->strides == NULL) {
        return error_no_memory(error);
    }
    for (; self->buffer_count < allocations; self->buffer_count++) {
        TRY(codec_decode_next(&item_schema, &ticket, &item, error));
        TRY(shared_buffer_open(&self->buffers[self->buffer_count], item.buffer, gpu, error));
    }
    for (size_t i = 0; i < tensors->count; i++) {
        TRY(codec_decode_next(&item_schema, &ticket, &item, error));
        TRY(read_source(self, tensors, i, &item, error));
    }
    return direct_fp8_allocate(self->sources, tensors, gpu, &self->scales, error);
}

static plan_side locate(const tensor_mapping *self, const manifest *tensors, size_t index) {
    const wsync_view *source = &self->sources[index];
    return (plan_side){(uintptr_t)source->data, source->dtype, source->strides,
                       manifest_region(tensors, index),
                       direct_fp8_of(self->sources, tensors, index)};
}

static bool casts(const tensor_mapping *self) {
    return self->casts;
}

static const char *name_within(const view_list *list, const device_allocation *allocation) {
    for (size_t i = 0; i < list->described.count; i++) {
        if ((uintptr_t)list->views[i].data - (uintptr_t)allocation->base < allocation->size) {
            return list->views[i].name;
        }
    }
    return "";
}

static wsync_status check(const tensor_mapping *self, const view_list *registered, bool *moved,
                          wsync_error *error) {
    *moved = false;
    for (size_t i = 0; i < self->buffer_count; i++) {
        const device_allocation *shared = &self->allocations[i];
        if (device_gpus()->is_live(shared)) {
            continue;
        }
        device_allocation found;
        wsync_error cause = WSYNC_ERROR_INIT;
        if (device_gpus()->find_allocation(self->device, shared->base, &found, &cause) !=
            WSYNC_OK) {
            return error_set(error, WSYNC_ERR_INVALID,
                             "the memory of registered tensor %s is gone (%s); register the "
                             "tensors that replace it",
                             name_within(registered, shared), cause.message);
        }
        *moved = *moved || found.id != shared->id;
    }
    return WSYNC_OK;
}

static const mapping_ops direct_mapping = {.share = share,
                                           .open = open_mapping,
                                           .close = close_mapping,
                                           .check = check,
                                           .locate = locate,
                                           .casts = casts};

const transport_ops cuda_direct_transport = {.needs_gpus = true, .mapping = &direct_mapping};

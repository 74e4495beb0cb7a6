/* The cuda-direct transport: consumers map the memory that holds the producer's registered
 * tensors. There is no ring, and the whole update is one chunk.
 *
 * Its ticket is a run of maps: the counts, one map for each shared buffer, and one for each tensor.
 */
#include <stdlib.h>

#include "common/control/codec.h"
#include "common/tensor/dtype.h"
#include "common/tensor/view.h"
#include "common/transport/direct/direct_fp8.h"
#include "common/transport/direct/tensor_memory.h"
#include "common/transport/transport.h"

struct tensor_mapping {
    wsync_device device;
    tensor_memory memory;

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

static bool is_shared(const route_request *request, size_t index) {
    return request->sent->entries[index].bytes > 0 &&
           !direct_is_scales(request->held, request->sent, index);
}

static int by_view(const void *a, const void *b) {
    const wsync_view *first = ((const placed_tensor *)a)->view;
    const wsync_view *second = ((const placed_tensor *)b)->view;
    return (first > second) - (first < second);
}

/* `placed` has the shared tensors, in the manifest's order. */
static wsync_status write_ticket(const tensor_memory *memory, const route_request *request,
                                 const placed_tensor *placed, blob *ticket, wsync_error *error) {
    ticket_item counts = {.allocations = memory->buffer_count, .tensors = request->sent->count};
    wsync_status status = codec_encode(&item_schema, &counts, ticket, error);
    blob buffer = {0};
    for (size_t i = 0; status == WSYNC_OK && i < memory->buffer_count; i++) {
        buffer.size = 0;
        status = shared_buffer_ticket(&memory->buffers[i], &buffer, error);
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
            item.allocation = placed->buffer;
            item.offset = placed->offset;
            placed++;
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
    tensor_memory_close(&self->memory);
    if (self->scales != NULL) {
        device_ops_of(self->device)->release(self->device, self->scales);
    }
    free(self->sources);
    free(self->strides);
    free(self);
}

static wsync_status share(tensor_mapping **made, const route_request *request, blob *ticket,
                          wsync_error *error) {
    TRY(create(made, request->gpu, error));
    tensor_mapping *self = *made;
    placed_tensor *placed = calloc(request->sent->count + 1, sizeof(*placed));
    if (placed == NULL) {
        return error_no_memory(error);
    }
    size_t count = 0;
    for (size_t i = 0; i < request->sent->count; i++) {
        if (is_shared(request, i)) {
            placed[count++].view = &request->held[i];
        }
    }
    wsync_status status = tensor_memory_share(&self->memory, request->gpu, placed, count,
                                              request->values->timeout, error);
    if (status == WSYNC_OK) {
        qsort(placed, count, sizeof(*placed), by_view);
        status = write_ticket(&self->memory, request, placed, ticket, error);
    }
    free(placed);
    TRY(status);
    return request->on_freed.run != NULL
               ? tensor_memory_watch(&self->memory, request->on_freed, error)
               : WSYNC_OK;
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
        valid = item->allocation < self->memory.buffer_count &&
                lies_within(&source, item->offset, self->memory.buffers[item->allocation].size);
        source.data =
            valid ? (char *)self->memory.buffers[item->allocation].data + item->offset : NULL;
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

/* Moves *ticket past them. */
static wsync_status open_buffers(tensor_memory *memory, span *ticket, size_t count, mapper user,
                                 wsync_error *error) {
    span *buffers = calloc(count + 1, sizeof(*buffers));
    wsync_status status = buffers != NULL ? WSYNC_OK : error_no_memory(error);
    for (size_t i = 0; status == WSYNC_OK && i < count; i++) {
        ticket_item item = {0};
        status = codec_decode_next(&item_schema, ticket, &item, error);
        buffers[i] = item.buffer;
    }
    status = status == WSYNC_OK ? tensor_memory_open(memory, buffers, count, user, error) : status;
    free(buffers);
    return status;
}

static wsync_status open_mapping(tensor_mapping **made, span ticket, const manifest *tensors,
                                 mapper user, wsync_error *error) {
    ticket_item item;
    TRY(codec_decode_next(&item_schema, &ticket, &item, error));
    if (item.tensors != tensors->count || item.allocations > tensors->count) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the route does not fit the manifest");
    }
    TRY(create(made, user.device, error));
    tensor_mapping *self = *made;
    self->sources = calloc(tensors->count + 1, sizeof(*self->sources));
    self->strides = calloc(tensors->dim_count + 1, sizeof(*self->strides));
    if (self->sources == NULL || self->strides == NULL) {
        return error_no_memory(error);
    }
    TRY(open_buffers(&self->memory, &ticket, item.allocations, user, error));
    for (size_t i = 0; i < tensors->count; i++) {
        TRY(codec_decode_next(&item_schema, &ticket, &item, error));
        TRY(read_source(self, tensors, i, &item, error));
    }
    return direct_fp8_allocate(self->sources, tensors, user.device, &self->scales, error);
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

static wsync_status check(const tensor_mapping *self, const view_list *registered, bool *moved,
                          wsync_error *error) {
    *moved = !tensor_memory_is_intact(&self->memory);
    for (size_t i = 0; *moved && i < registered->described.count; i++) {
        const wsync_view *view = &registered->views[i];
        wsync_error cause = WSYNC_ERROR_INIT;
        if (registered->described.entries[i].bytes > 0 &&
            tensor_memory_check_present(self->device, view, &cause) != WSYNC_OK) {
            return error_set(error, WSYNC_ERR_INVALID,
                             "the memory of registered tensor %s is gone (%s); bring it back, or "
                             "register the tensors that replace it",
                             view->name, cause.message);
        }
    }
    return WSYNC_OK;
}

static bool has_pages(const tensor_mapping *self) {
    return self->memory.has_pages;
}

static const mapping_ops direct_mapping = {.share = share,
                                           .open = open_mapping,
                                           .close = close_mapping,
                                           .check = check,
                                           .has_pages = has_pages,
                                           .locate = locate,
                                           .casts = casts};

const transport_ops cuda_direct_transport = {.needs_gpus = true, .mapping = &direct_mapping};

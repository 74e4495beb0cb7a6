/* The shm and cuda-ipc transports: one ring, on the host or on a GPU. */
#include <stdlib.h>
#include <unistd.h>

#include "common/protocol/codec.h"
#include "common/transport/transport.h"

#define LARGEST_CHUNK_BYTES (UINT64_C(1) << 50)

typedef struct ring_shape {
    uint64_t chunk_bytes;
    uint64_t slots;
} ring_shape;

/* Two processes take turns on a GPU, at about 150 us a turn, so its chunks must be large and few.
 * The host's must outweigh a message; when they cross the bus, also a turn. There both ends work at
 * once, and spare slots let each go on while a message is on its way. */
static const ring_shape gpu_ring = {UINT64_C(512) << 20, 2};
static const ring_shape pinned_ring = {UINT64_C(64) << 20, 4};
static const ring_shape host_ring = {UINT64_C(4) << 20, 4};

typedef struct ring_ticket {
    span buffer;
    uint64_t chunk_bytes;
    uint64_t slots;
} ring_ticket;

static const codec_field ticket_fields[] = {
    CODEC_FIELD(ring_ticket, buffer, CODEC_BYTES),
    CODEC_FIELD(ring_ticket, chunk_bytes, CODEC_UINT),
    CODEC_FIELD(ring_ticket, slots, CODEC_UINT),
};
static const codec_schema ticket_schema = {ticket_fields, COUNT_OF(ticket_fields)};

static wsync_status lay_out(route *self, wsync_device device, uint64_t chunk_bytes, uint64_t slots,
                            wsync_error *error) {
    if (chunk_bytes == 0 || chunk_bytes % 16 != 0 || chunk_bytes > LARGEST_CHUNK_BYTES ||
        slots == 0 || slots > SETTINGS_MAX_SLOTS) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "no ring can have such slots");
    }
    self->device = device;
    self->chunk_bytes = chunk_bytes;
    self->slots = slots;
    self->slot_stride = round_up(chunk_bytes, 256);
    self->buffers = calloc(1, sizeof(*self->buffers));
    if (self->buffers == NULL) {
        return error_no_memory(error);
    }
    self->buffer_count = 1;
    return WSYNC_OK;
}

/* In whole pages, so that it can be pinned. */
static uint64_t ring_bytes(const route *self) {
    return round_up(self->slot_stride * self->slots, (uint64_t)sysconf(_SC_PAGESIZE));
}

static wsync_status serve(route *self, const settings *values, wsync_device device,
                          ring_shape usual, blob *ticket, wsync_error *error) {
    uint64_t bytes = values->chunk_size != 0 ? values->chunk_size : usual.chunk_bytes;
    uint64_t slots = values->slots != 0 ? values->slots : usual.slots;
    /* No element is split between chunks, and a tensor's alignment in the stream holds in a slot.
     */
    TRY(lay_out(self, device, bytes - bytes % (bytes >= 4096 ? 256 : 16), slots, error));
    wsync_status status = shared_buffer_create(self->buffers, device, ring_bytes(self), error);
    if (status != WSYNC_OK) {
        error_add_context(error, "no ring of %g MiB on %s (see chunk_size and slots)",
                          (double)ring_bytes(self) / (1 << 20), device_name(device).text);
        return status;
    }
    blob buffer = {0};
    status = shared_buffer_ticket(self->buffers, &buffer, error);
    if (status == WSYNC_OK) {
        ring_ticket sent = {blob_span(&buffer), self->chunk_bytes, self->slots};
        status = codec_encode(&ticket_schema, &sent, ticket, error);
    }
    blob_destroy(&buffer);
    return status;
}

static wsync_status open_ring(route *self, span ticket, wsync_device device, wsync_error *error) {
    ring_ticket received;
    TRY(codec_decode(&ticket_schema, ticket, &received, error));
    TRY(lay_out(self, device, received.chunk_bytes, received.slots, error));
    TRY(shared_buffer_open(self->buffers, received.buffer, device, error));
    if (self->buffers->size < ring_bytes(self)) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the ring is smaller than its slots");
    }
    return WSYNC_OK;
}

static wsync_status serve_on_gpu(route *self, const route_supply *supply, blob *ticket,
                                 wsync_error *error) {
    if (supply->gpu == WSYNC_HOST) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "the producer uses no GPU");
    }
    return serve(self, supply->values, supply->gpu, gpu_ring, ticket, error);
}

static wsync_status open_on_gpu(route *self, span ticket, const manifest *tensors, wsync_device gpu,
                                wsync_error *error) {
    (void)tensors;
    return open_ring(self, ticket, gpu, error);
}

static wsync_status serve_on_host(route *self, const route_supply *supply, blob *ticket,
                                  wsync_error *error) {
    return serve(self, supply->values, WSYNC_HOST,
                 supply->gpu == WSYNC_HOST ? host_ring : pinned_ring, ticket, error);
}

static wsync_status open_on_host(route *self, span ticket, const manifest *tensors,
                                 wsync_device gpu, wsync_error *error) {
    (void)tensors;
    (void)gpu;
    return open_ring(self, ticket, WSYNC_HOST, error);
}

const transport_ops cuda_ipc_transport = {serve_on_gpu, open_on_gpu};
const transport_ops shm_transport = {serve_on_host, open_on_host};

wsync_status ring_slot(route *self, uint64_t chunk, wsync_device gpu, route_slot *slot,
                       wsync_error *error) {
    char *ring = self->buffers->data;
    if (self->device == WSYNC_HOST && gpu != WSYNC_HOST && self->pinned == NULL) {
        void *pinned = NULL;
        TRY(device_ops_of(gpu)->pin(gpu, ring, ring_bytes(self), &pinned, error));
        self->pinned = pinned;
        self->pinned_for = gpu;
    }
    uint64_t offset = chunk % self->slots * self->slot_stride;
    *slot = (route_slot){ring + offset, self->device,
                         (uintptr_t)(self->device == WSYNC_HOST ? self->pinned : ring) + offset};
    return WSYNC_OK;
}

/* Rings, on the host or on a GPU. Over shm and cuda-ipc consumers map the producer's; over tcp and
 * nccl each makes one of the same shape. */
#include <stdlib.h>
#include <unistd.h>

#include "common/control/codec.h"
#include "common/transport/transport.h"

#define LARGEST_CHUNK_BYTES (UINT64_C(1) << 50)
/* That a consumer allocates on the producer's word. */
#define LARGEST_OWN_RING_BYTES (UINT64_C(32) << 30)

typedef struct ring_shape {
    uint64_t chunk_bytes;
    uint64_t slots;
    uint64_t least_chunk_bytes; /* when many rings share the memory of one */
} ring_shape;

/* Two processes take turns on a GPU, at about 150 us a turn, so its chunks must be large and few.
 * The host's must outweigh a message; when they cross the bus, also a turn. There both ends work at
 * once, and spare slots let each go on while a message is on its way. */
static const ring_shape gpu_ring = {UINT64_C(512) << 20, 2, UINT64_C(32) << 20};
static const ring_shape pinned_ring = {UINT64_C(64) << 20, 4, UINT64_C(8) << 20};
static const ring_shape host_ring = {UINT64_C(4) << 20, 4, UINT64_C(4) << 20};
/* Packing, carrying and unpacking each take a slot. Over tcp the ring is also all that may be on
 * the way, so it covers a round trip of 50 ms at 20 Gbit/s. */
static const ring_shape nccl_ring = {UINT64_C(128) << 20, 4, UINT64_C(4) << 20};
static const ring_shape tcp_ring = {UINT64_C(16) << 20, 8, UINT64_C(1) << 20};
/* A GPU searches a smaller chunk for changes in little more time than its launches take. */
static const ring_shape searched_ring = {UINT64_C(64) << 20, 8, UINT64_C(4) << 20};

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

static wsync_status allocate(route *self, wsync_error *error) {
    wsync_status status =
        shared_buffer_create(self->buffers, self->device, ring_bytes(self), error);
    if (status != WSYNC_OK) {
        error_add_context(error, "no ring of %g MiB on %s (see chunk_size and slots)",
                          (double)ring_bytes(self) / (1 << 20), device_name(self->device).text);
    }
    return status;
}

/* Consumers that want different pieces each get a ring, and one that is carried to has a ring for
 * each producer. Either way the rings together take about as much as one. */
static uint64_t choose_chunk_bytes(const route_request *supply, ring_shape usual, bool is_carried) {
    const settings *values = supply->values;
    uint64_t bytes = usual.chunk_bytes;
    if (supply->pieces != NULL) {
        uint64_t rings = LARGER(values->consumers, is_carried ? (uint64_t)values->world_size : 1);
        bytes = LARGER(bytes / rings, usual.least_chunk_bytes);
    }
    bytes = values->chunk_size != 0 ? values->chunk_size : bytes;
    if (supply->pieces != NULL) {
        bytes = SMALLER(bytes, round_up(supply->pieces->payload_bytes + 1, 256));
    }
    /* No element is split between chunks, and a tensor's alignment in the stream holds in a
     * slot. */
    return bytes - bytes % (bytes >= 4096 ? 256 : 16);
}

static wsync_status serve(route *self, const route_request *supply, wsync_device device,
                          ring_shape usual, bool is_carried, blob *ticket, wsync_error *error) {
    uint64_t slots = supply->values->slots != 0 ? supply->values->slots : usual.slots;
    TRY(lay_out(self, device, choose_chunk_bytes(supply, usual, is_carried), slots, error));
    TRY(allocate(self, error));
    blob buffer = {0};
    wsync_status status =
        is_carried ? WSYNC_OK : shared_buffer_ticket(self->buffers, &buffer, error);
    if (status == WSYNC_OK) {
        ring_ticket sent = {blob_span(&buffer), self->chunk_bytes, self->slots};
        status = codec_encode(&ticket_schema, &sent, ticket, error);
    }
    blob_destroy(&buffer);
    return status;
}

static wsync_status open_ring(route *self, span ticket, wsync_device device, bool is_carried,
                              wsync_error *error) {
    ring_ticket received;
    TRY(codec_decode(&ticket_schema, ticket, &received, error));
    TRY(lay_out(self, device, received.chunk_bytes, received.slots, error));
    if (is_carried && ring_bytes(self) > LARGEST_OWN_RING_BYTES) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "the producer's chunk_size and slots make a ring of more than %d GiB",
                         (int)(LARGEST_OWN_RING_BYTES >> 30));
    }
    TRY(is_carried ? allocate(self, error)
                   : shared_buffer_open(self->buffers, received.buffer, device, error));
    if (self->buffers->size < ring_bytes(self)) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the ring is smaller than its slots");
    }
    return WSYNC_OK;
}

static wsync_status serve_cuda_ipc(route *self, const route_request *supply, blob *ticket,
                                   wsync_error *error) {
    return serve(self, supply, supply->gpu, gpu_ring, false, ticket, error);
}

static wsync_status open_cuda_ipc(route *self, span ticket, const manifest *tensors,
                                  wsync_device gpu, wsync_error *error) {
    (void)tensors;
    return open_ring(self, ticket, gpu, false, error);
}

static wsync_status serve_nccl(route *self, const route_request *supply, blob *ticket,
                               wsync_error *error) {
    return serve(self, supply, supply->gpu, nccl_ring, true, ticket, error);
}

static wsync_status open_nccl(route *self, span ticket, const manifest *tensors, wsync_device gpu,
                              wsync_error *error) {
    (void)tensors;
    return open_ring(self, ticket, gpu, true, error);
}

static wsync_status serve_shm(route *self, const route_request *supply, blob *ticket,
                              wsync_error *error) {
    return serve(self, supply, WSYNC_CPU, supply->gpu == WSYNC_CPU ? host_ring : pinned_ring, false,
                 ticket, error);
}

static wsync_status open_shm(route *self, span ticket, const manifest *tensors, wsync_device gpu,
                             wsync_error *error) {
    (void)tensors;
    (void)gpu;
    return open_ring(self, ticket, WSYNC_CPU, false, error);
}

static wsync_status serve_tcp(route *self, const route_request *supply, blob *ticket,
                              wsync_error *error) {
    bool is_searched = supply->values->delta && supply->values->delta_device == PLACEMENT_CUDA &&
                       supply->gpu != WSYNC_CPU;
    return serve(self, supply, WSYNC_CPU, is_searched ? searched_ring : tcp_ring, true, ticket,
                 error);
}

static wsync_status open_tcp(route *self, span ticket, const manifest *tensors, wsync_device gpu,
                             wsync_error *error) {
    (void)tensors;
    (void)gpu;
    return open_ring(self, ticket, WSYNC_CPU, true, error);
}

const transport_ops cuda_ipc_transport = {
    .serve = serve_cuda_ipc, .open = open_cuda_ipc, .needs_gpus = true};
const transport_ops nccl_transport = {.serve = serve_nccl,
                                      .open = open_nccl,
                                      .needs_gpus = true,
                                      .sender = &nccl_sender,
                                      .receiver = &nccl_receiver,
                                      .needs_digests = true};
const transport_ops shm_transport = {.serve = serve_shm, .open = open_shm};
const transport_ops tcp_transport = {
    .serve = serve_tcp, .open = open_tcp, .sender = &tcp_sender, .receiver = &tcp_receiver};

wsync_status ring_slot(route *self, uint64_t chunk, wsync_device gpu, route_slot *slot,
                       wsync_error *error) {
    char *ring = self->buffers->data;
    if (self->device == WSYNC_CPU && gpu != WSYNC_CPU && self->pinned == NULL) {
        void *pinned = NULL;
        TRY(device_ops_of(gpu)->pin(gpu, ring, ring_bytes(self), &pinned, error));
        self->pinned = pinned;
        self->pinned_for = gpu;
    }
    uint64_t offset = chunk % self->slots * self->slot_stride;
    *slot = (route_slot){ring + offset, self->device,
                         (uintptr_t)(self->device == WSYNC_CPU ? self->pinned : ring) + offset};
    return WSYNC_OK;
}

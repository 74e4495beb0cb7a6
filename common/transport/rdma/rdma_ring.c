#include "common/transport/rdma/rdma_ring.h"

#include "common/base/log.h"
#include "common/transport/rdma/ucx_library.h"

static const codec_field fields[] = {
    CODEC_FIELD(rdma_ticket, release, CODEC_UINT), CODEC_FIELD(rdma_ticket, worker, CODEC_BYTES),
    CODEC_FIELD(rdma_ticket, key, CODEC_BYTES),    CODEC_FIELD(rdma_ticket, address, CODEC_UINT),
    CODEC_FIELD(rdma_ticket, on_gpu, CODEC_BOOL),
};
const codec_schema rdma_ticket_schema = {fields, COUNT_OF(fields)};

static wsync_status register_ring(rdma_ring *self, ucx_worker *locked, const chunk_ring *ring,
                                  blob *ticket, wsync_error *error) {
    bool on_gpu = ring->device != WSYNC_CPU;
    blob key = {0};
    wsync_status status = ucx_register(locked, ring->buffer.data, ring_bytes(ring), on_gpu,
                                       &self->memory, ticket != NULL ? &key : NULL, error);
    if (status == WSYNC_OK && ticket != NULL) {
        rdma_ticket sent = {ucx_release(), blob_span(&locked->address), blob_span(&key),
                            (uintptr_t)ring->buffer.data, on_gpu};
        status = codec_encode(&rdma_ticket_schema, &sent, ticket, error);
        if (status != WSYNC_OK) {
            ucx_unregister(locked, self->memory);
        }
    }
    blob_destroy(&key);
    return status;
}

static wsync_status allocate(chunk_ring *ring, wsync_device device, wsync_device own_gpu,
                             wsync_error *error) {
    chunk_ring shape = *ring;
    ring_close(ring);
    TRY(ring_init(ring, device, shape.chunk_bytes, shape.slots, error));
    TRY(ring_allocate(ring, error));
    /* Pin it now. UCX would otherwise do so, and CUDA refuses to pin memory twice. */
    uint64_t pinned = 0;
    return own_gpu != WSYNC_CPU ? ring_slot_on_gpu(ring, 0, own_gpu, &pinned, error) : WSYNC_OK;
}

static wsync_status place(rdma_ring *self, rdma_worker *worker, chunk_ring *ring,
                          wsync_device device, wsync_device own_gpu, blob *ticket,
                          wsync_error *error) {
    TRY(allocate(ring, device, own_gpu, error));
    wsync_status status = register_ring(self, rdma_worker_lock(worker), ring, ticket, error);
    rdma_worker_unlock(worker);
    return status;
}

wsync_status rdma_ring_open(rdma_ring *self, rdma_worker *worker, chunk_ring *ring,
                            const resources *owner, blob *ticket, wsync_error *error) {
    wsync_device gpu = rdma_worker_gpu(worker);
    wsync_error cause = WSYNC_ERROR_INIT;
    wsync_status status = place(self, worker, ring, gpu, owner->gpu, ticket, &cause);
    if (status != WSYNC_OK && gpu != WSYNC_CPU && owner->values.rdma_memory == PLACEMENT_AUTO) {
        log_write(WSYNC_LOG_WARNING, "rdma goes through host memory: %s", cause.message);
        status = place(self, worker, ring, WSYNC_CPU, owner->gpu, ticket, &cause);
    }
    if (status != WSYNC_OK) {
        return error_copy(error, &cause);
    }
    log_write(WSYNC_LOG_DEBUG, "UCX " UCX_RELEASE_FORMAT " has registered a ring on %s",
              UCX_RELEASE_PARTS(ucx_release()), device_name(ring->device).text);
    self->worker = rdma_worker_retain(worker);
    self->buffer = shared_buffer_retain(&ring->buffer);
    self->is_exposed = ticket != NULL;
    return WSYNC_OK;
}

void rdma_ring_close(rdma_ring *self) {
    if (self->worker == NULL) {
        return;
    }
    ucx_unregister(rdma_worker_lock(self->worker), self->memory);
    if (self->is_exposed) {
        rdma_worker_retire(self->worker, &self->buffer);
    }
    rdma_worker_unlock(self->worker);
    rdma_worker_release(self->worker);
    shared_buffer_close(&self->buffer);
    *self = (rdma_ring){0};
}

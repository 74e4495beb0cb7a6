#include "common/memory/ring.h"

#include <unistd.h>

#include "common/settings/settings.h"

#define LARGEST_CHUNK_BYTES (UINT64_C(1) << 50)

wsync_status ring_init(chunk_ring *self, wsync_device device, uint64_t chunk_bytes, uint64_t slots,
                       wsync_error *error) {
    if (chunk_bytes == 0 || chunk_bytes % 16 != 0 || chunk_bytes > LARGEST_CHUNK_BYTES ||
        slots == 0 || slots > SETTINGS_MAX_SLOTS) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "no ring can have such slots");
    }
    *self = (chunk_ring){.device = device,
                         .chunk_bytes = chunk_bytes,
                         .slots = slots,
                         .slot_stride = round_up(chunk_bytes, 256)};
    return WSYNC_OK;
}

/* In whole pages, so that it can be pinned. */
uint64_t ring_bytes(const chunk_ring *self) {
    return round_up(self->slot_stride * self->slots, (uint64_t)sysconf(_SC_PAGESIZE));
}

static wsync_status explain(const chunk_ring *self, wsync_status status, wsync_error *error) {
    if (status != WSYNC_OK) {
        error_add_context(error, "no ring of %g MiB on %s (see chunk_size and slots)",
                          (double)ring_bytes(self) / (1 << 20), device_name(self->device).text);
    }
    return status;
}

wsync_status ring_allocate(chunk_ring *self, wsync_error *error) {
    return explain(self, shared_buffer_create(&self->buffer, self->device, ring_bytes(self), error),
                   error);
}

wsync_status ring_allocate_for_readers(chunk_ring *self, int64_t timeout, wsync_error *error) {
    wsync_status status = shared_buffer_create_for_readers(&self->buffer, self->device,
                                                           ring_bytes(self), timeout, error);
    return explain(self, status, error);
}

wsync_status ring_map(chunk_ring *self, span ticket, int64_t timeout, waiter *cancel,
                      wsync_error *error) {
    TRY(shared_buffer_open_for_reading(&self->buffer, ticket,
                                       (mapper){self->device, timeout, cancel}, error));
    return self->buffer.size >= ring_bytes(self)
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_PROTOCOL, "the ring is smaller than its slots");
}

void ring_close(chunk_ring *self) {
    if (self->pinned != NULL) {
        device_ops_of(self->pinned_for)->unpin(self->pinned_for, self->buffer.data);
    }
    shared_buffer_close(&self->buffer);
    *self = (chunk_ring){0};
}

wsync_status ring_slot_on_gpu(chunk_ring *self, uint64_t chunk, wsync_device gpu, uint64_t *address,
                              wsync_error *error) {
    if (self->device == WSYNC_CPU && self->pinned == NULL) {
        void *pinned = NULL;
        TRY(shared_buffer_pin(&self->buffer, gpu, &pinned, error));
        self->pinned = pinned;
        self->pinned_for = gpu;
    }
    *address = (uintptr_t)(self->device == WSYNC_CPU ? self->pinned : self->buffer.data) +
               chunk % self->slots * self->slot_stride;
    return WSYNC_OK;
}

#include "common/transport/fallback_receiver.h"

#include <stdlib.h>

#include "common/transport/transport.h"

struct receiver {
    receiver_owner owner;
    uint64_t first; /* which `inner` knows as chunk 0 */
    receiver *inner;
    chunk_ring staging;
    wsync_stream stream;
};

static const receiver_ops *inner_ops(void) {
    return transport_ops_of(TRANSPORT_FALLBACK)->receiver;
}

static void destroy(receiver *self) {
    if (self->inner != NULL) {
        inner_ops()->destroy(self->inner);
    }
    if (self->stream != NULL) {
        device_gpus()->stream_destroy(self->owner.ring->device, self->stream);
    }
    ring_close(&self->staging);
    free(self);
}

static wsync_status open_parts(receiver *self, wsync_error *error) {
    const chunk_ring *ring = self->owner.ring;
    TRY(ring_init(&self->staging, WSYNC_CPU, ring->chunk_bytes, 1, error));
    TRY(ring_allocate(&self->staging, error));
    /* A chunk stays there only while it is collected, so all slots can share their memory. */
    self->staging.slots = ring->slots;
    self->staging.slot_stride = 0;
    TRY(ring->device != WSYNC_CPU ? device_gpus()->stream_create(ring->device, &self->stream, error)
                                  : WSYNC_OK);
    receiver_owner staged = self->owner;
    staged.ring = &self->staging;
    return inner_ops()->create(&self->inner, staged, error);
}

wsync_status fallback_receiver_create(receiver **made, receiver_owner owner, uint64_t first,
                                      wsync_error *error) {
    receiver *self = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    *self = (receiver){.owner = owner, .first = first};
    wsync_status status = open_parts(self, error);
    if (status != WSYNC_OK) {
        destroy(self);
        return status;
    }
    *made = self;
    return WSYNC_OK;
}

static void start(receiver *self, uint64_t epoch, uint64_t update) {
    inner_ops()->start(self->inner, epoch, update);
}

static void expect(receiver *self, uint64_t index, uint64_t size) {
    inner_ops()->expect(self->inner, index - self->first, size);
}

static wsync_status arrived(receiver *self, int64_t now, uint64_t *count, wsync_error *error) {
    uint64_t own = 0;
    TRY(inner_ops()->arrived(self->inner, now, &own, error));
    *count = self->first + own;
    return WSYNC_OK;
}

static wsync_status collect(receiver *self, uint64_t index, wsync_error *error) {
    const chunk_ring *ring = self->owner.ring;
    resources *own = self->owner.resources;
    TRY(inner_ops()->collect(self->inner, index - self->first, error));
    TRY(device_ops_of(ring->device)
            ->copy(ring->device, ring_slot(ring, index), self->staging.buffer.data,
                   ring->chunk_bytes, self->stream, error));
    return device_wait_for_stream(ring->device, self->stream, own->values.timeout,
                                  &own->event_loop.waiter, error);
}

static void stop(receiver *self) {
    inner_ops()->stop(self->inner);
}

static void receive(receiver *self, const message *received) {
    inner_ops()->receive(self->inner, received);
}

const receiver_ops fallback_receiver = {.destroy = destroy,
                                        .start = start,
                                        .expect = expect,
                                        .arrived = arrived,
                                        .collect = collect,
                                        .stop = stop,
                                        .receive = receive};

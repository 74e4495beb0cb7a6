/* A ring of slots, on the host or on a GPU. An update's payload is cut into chunks of one size, and
 * chunk i passes through slot i % slots. */
#ifndef COMMON_MEMORY_RING_H
#define COMMON_MEMORY_RING_H

#include "common/memory/shared_buffer.h"
#include "common/plan/plan.h"

/* Starts zeroed. */
typedef struct chunk_ring {
    wsync_device device;
    uint64_t chunk_bytes; /* every chunk but the last has this size */
    uint64_t slots;
    uint64_t slot_stride;
    shared_buffer buffer;

    /* Host memory is pinned for the first GPU that uses it. */
    wsync_device pinned_for;
    void *pinned;
} chunk_ring;

/* Gives it a shape, which may come from a peer. ring_allocate or ring_map then gives it memory. */
WSYNC_MUST_USE wsync_status ring_init(chunk_ring *self, wsync_device device, uint64_t chunk_bytes,
                                      uint64_t slots, wsync_error *error);
uint64_t ring_bytes(const chunk_ring *self);
WSYNC_MUST_USE wsync_status ring_allocate(chunk_ring *self, wsync_error *error);
/* The same, as shared_buffer_create_for_readers does it. */
WSYNC_MUST_USE wsync_status ring_allocate_for_readers(chunk_ring *self, int64_t timeout,
                                                      wsync_error *error);
/* Maps another process's ring for reading, by the ticket of its buffer. `cancel` is optional. */
WSYNC_MUST_USE wsync_status ring_map(chunk_ring *self, span ticket, int64_t timeout, waiter *cancel,
                                     wsync_error *error);
/* After the device has finished with it. Leaves it zeroed. */
void ring_close(chunk_ring *self);

/* In the next three, NULL stands for no ring: the whole payload is then one chunk. */
static inline uint64_t ring_chunk_bytes(const chunk_ring *self) {
    return self != NULL ? self->chunk_bytes : UINT64_C(1) << 61;
}

static inline uint64_t ring_chunk_count(const chunk_ring *self, uint64_t payload_bytes) {
    return round_up(payload_bytes, ring_chunk_bytes(self)) / ring_chunk_bytes(self);
}

static inline byte_range ring_chunk_range(const chunk_ring *self, uint64_t chunk,
                                          uint64_t payload_bytes) {
    uint64_t begin = chunk * ring_chunk_bytes(self);
    return byte_range_overlap((byte_range){begin, begin + ring_chunk_bytes(self)},
                              (byte_range){0, payload_bytes});
}

/* Where a chunk lies, as an address on the ring's device. */
static inline char *ring_slot(const chunk_ring *self, uint64_t chunk) {
    return (char *)self->buffer.data + chunk % self->slots * self->slot_stride;
}

/* The same for the kernels of `gpu`. */
WSYNC_MUST_USE wsync_status ring_slot_on_gpu(chunk_ring *self, uint64_t chunk, wsync_device gpu,
                                             uint64_t *address, wsync_error *error);

#endif

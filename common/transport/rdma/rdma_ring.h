/* A ring whose memory is registered with UCX, at either end, and the ticket for reading one. */
#ifndef COMMON_TRANSPORT_RDMA_RDMA_RING_H
#define COMMON_TRANSPORT_RDMA_RDMA_RING_H

#include "common/control/codec.h"
#include "common/memory/ring.h"
#include "common/transport/rdma/rdma_worker.h"

typedef struct rdma_ticket {
    uint64_t release; /* of the producer's UCX */
    span worker;      /* its address */
    span key;
    uint64_t address; /* of the first slot */
    bool on_gpu;
} rdma_ticket;

extern const codec_schema rdma_ticket_schema;

/* Starts zeroed. It keeps the worker and the memory alive. */
typedef struct rdma_ring {
    rdma_worker *worker;
    shared_buffer buffer;
    ucx_memory *memory;
    bool is_exposed;
} rdma_ring;

/* Gives `ring`, which has only a shape, its memory: on the worker's GPU if that can be registered,
 * and otherwise on the host. With a `ticket` to append to, its holders can read the ring. */
WSYNC_MUST_USE wsync_status rdma_ring_open(rdma_ring *self, rdma_worker *worker, chunk_ring *ring,
                                           const resources *owner, blob *ticket,
                                           wsync_error *error);
/* No read into it may be unfinished. Does nothing after a failed open. */
void rdma_ring_close(rdma_ring *self);

#endif

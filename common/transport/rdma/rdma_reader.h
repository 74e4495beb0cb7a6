/* Reads chunks from one ring of a producer into the same slots of a consumer's, on the worker's
 * thread and over a connection of its own. */
#ifndef COMMON_TRANSPORT_RDMA_RDMA_READER_H
#define COMMON_TRANSPORT_RDMA_RDMA_READER_H

#include "common/transport/rdma/rdma_ring.h"

typedef struct rdma_reader rdma_reader;

/* Gives `ring`, which has only a shape, its memory. The owner's event loop is woken whenever there
 * is news. After `destroy` nothing writes to memory that has been freed. */
WSYNC_MUST_USE wsync_status rdma_reader_create(rdma_reader **made, resources *owner,
                                               chunk_ring *ring, const rdma_ticket *ticket,
                                               wsync_error *error);
void rdma_reader_destroy(rdma_reader *self);

/* The rest never wait for UCX, and may be called on any thread. */

/* Gives up all unfinished reads, and counts chunks from 0 again. A read that fails is tried again
 * on a new connection, up to `retries` times in a row. */
void rdma_reader_reset(rdma_reader *self, int retries);
/* The next chunk, whose slot is free. */
void rdma_reader_add(rdma_reader *self, uint64_t size);
/* Gives how many chunks are whole, or the failure after which no more will be. */
WSYNC_MUST_USE wsync_status rdma_reader_arrived(rdma_reader *self, uint64_t *count,
                                                wsync_error *error);

#endif

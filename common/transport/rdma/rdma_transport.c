/* The rdma transport: consumers read chunks from the producer's ring, through UCX.
 * docs/internals/rdma.md describes it. */
#include "common/transport/rdma/rdma_receiver.h"
#include "common/transport/rdma/rdma_sender.h"
#include "common/transport/rdma/ucx.h"
#include "common/transport/transport.h"

/* Packing, reading and unpacking each take a slot, and the fourth keeps the link busy while an ack
 * travels. A GPU's chunk takes over a millisecond at 400 Gbit/s, and so outweighs a launch. */
static ring_shape usual_ring(const route_request *request) {
    return request->gpu != WSYNC_CPU ? (ring_shape){UINT64_C(64) << 20, 4, UINT64_C(2) << 20}
                                     : (ring_shape){UINT64_C(8) << 20, 4, UINT64_C(1) << 20};
}

const transport_ops rdma_transport = {.needs_digests = true,
                                      .sends_one_copy_each = true,
                                      .check_possible = ucx_check_possible,
                                      .is_unencrypted = true,
                                      .usual_ring = usual_ring,
                                      .sender = &rdma_sender,
                                      .receiver = &rdma_receiver};

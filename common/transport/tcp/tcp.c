/* The tcp transport: chunks travel in parts, over ZeroMQ connections. */
#include "common/transport/tcp/tcp_receiver.h"
#include "common/transport/tcp/tcp_sender.h"
#include "common/transport/transport.h"

/* The ring is all that may be on the way, so it covers a round trip of 50 ms at 20 Gbit/s. A GPU
 * that looks for deltas gets larger chunks, since launching would take most of its time. */
static ring_shape usual_ring(const route_request *request) {
    bool is_searched = request->values->delta && request->values->delta_device == PLACEMENT_CUDA &&
                       request->gpu != WSYNC_CPU;
    return is_searched ? (ring_shape){UINT64_C(64) << 20, 8, UINT64_C(4) << 20}
                       : (ring_shape){UINT64_C(16) << 20, 8, UINT64_C(1) << 20};
}

const transport_ops tcp_transport = {.carries_deltas = true,
                                     .sends_one_copy_each = true,
                                     .usual_ring = usual_ring,
                                     .sender = &tcp_sender,
                                     .receiver = &tcp_receiver};

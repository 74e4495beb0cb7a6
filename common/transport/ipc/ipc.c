/* The cuda-ipc and shm transports: consumers on the producer's host map its ring. */
#include "common/transport/transport.h"

/* Two processes take turns on a GPU, at about 150 us a turn, so its chunks are large and few. */
static ring_shape gpu_ring(const route_request *request) {
    (void)request;
    return (ring_shape){UINT64_C(512) << 20, 2, UINT64_C(32) << 20};
}

/* A chunk in host memory must take longer than a message, and if it crosses the bus, longer than a
 * turn on the GPU. Both ends work at once, and spare slots let each go on during a message. */
static ring_shape host_ring(const route_request *request) {
    return request->gpu == WSYNC_CPU ? (ring_shape){UINT64_C(4) << 20, 4, UINT64_C(4) << 20}
                                     : (ring_shape){UINT64_C(64) << 20, 4, UINT64_C(8) << 20};
}

const transport_ops cuda_ipc_transport = {
    .needs_gpus = true, .has_ring_of_pages = true, .usual_ring = gpu_ring};
const transport_ops shm_transport = {.usual_ring = host_ring};

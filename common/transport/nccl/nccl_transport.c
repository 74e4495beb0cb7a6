/* The nccl transport: chunks travel between rings on GPUs. docs/internals/nccl.md describes it. */
#include "common/collective/gpu/nccl_variables.h"
#include "common/transport/nccl/nccl_receiver.h"
#include "common/transport/nccl/nccl_sender.h"
#include "common/transport/transport.h"

/* Packing, sending and unpacking each take a slot. */
static ring_shape usual_ring(const route_request *request) {
    (void)request;
    return (ring_shape){UINT64_C(128) << 20, 4, UINT64_C(4) << 20};
}

const transport_ops nccl_transport = {
    .needs_gpus = true,
    .needs_own_gpu = true,
    .needs_digests = true,
    .is_unencrypted = true,
    .check_can_stay_on_host = nccl_check_can_stay_on_host,
    .advice = "set NCCL_SOCKET_IFNAME and NCCL_IB_HCA to interfaces and cards that reach the other "
              "end, or NCCL_P2P_DISABLE=1 within a host; NCCL_DEBUG=INFO shows what NCCL tried",
    .usual_ring = usual_ring,
    .sender = &nccl_sender,
    .receiver = &nccl_receiver};

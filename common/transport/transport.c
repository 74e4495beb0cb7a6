#include "common/transport/transport.h"

extern const transport_ops cuda_direct_transport, cuda_ipc_transport, nccl_transport, shm_transport,
    tcp_transport;

const transport_ops *transport_ops_of(transport_kind kind) {
    static const transport_ops *const table[TRANSPORT_COUNT] = {
        [TRANSPORT_CUDA_DIRECT] = &cuda_direct_transport,
        [TRANSPORT_CUDA_IPC] = &cuda_ipc_transport,
        [TRANSPORT_NCCL] = &nccl_transport,
        [TRANSPORT_SHM] = &shm_transport,
        [TRANSPORT_TCP] = &tcp_transport,
    };
    return table[kind];
}

transport_kind transport_from_name(span name) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        if (span_equals(name, span_of_text(transport_name(kind)))) {
            return kind;
        }
    }
    return TRANSPORT_AUTO;
}

bool transport_maps_tensors(transport_kind kind) {
    return kind != TRANSPORT_AUTO && transport_ops_of(kind)->mapping != NULL;
}

bool transport_has_receiver(transport_kind kind) {
    return kind != TRANSPORT_AUTO && transport_ops_of(kind)->receiver != NULL;
}

unsigned transports_where(bool (*passes)(transport_kind kind)) {
    unsigned bits = 0;
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        bits |= (unsigned)passes(kind) << kind;
    }
    return bits;
}

#include "common/transport/transport.h"

extern const transport_ops cuda_direct_transport, cuda_ipc_transport, nccl_transport, shm_transport,
    rdma_transport, tcp_transport;

const transport_ops *transport_ops_of(transport_kind kind) {
    static const transport_ops *const table[TRANSPORT_COUNT] = {
        [TRANSPORT_CUDA_DIRECT] = &cuda_direct_transport,
        [TRANSPORT_CUDA_IPC] = &cuda_ipc_transport,
        [TRANSPORT_NCCL] = &nccl_transport,
        [TRANSPORT_SHM] = &shm_transport,
        [TRANSPORT_RDMA] = &rdma_transport,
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

bool transport_can_fall_back(transport_kind kind, wsync_status failure) {
    return transport_has_receiver(kind) && kind != TRANSPORT_FALLBACK &&
           failure != WSYNC_ERR_PEER && failure != WSYNC_ERR_PROTOCOL;
}

wsync_status transport_check_trust(transport_kind kind, trust producer, trust consumer,
                                   wsync_error *error) {
    const transport_ops *ops = transport_ops_of(kind);
    if (!ops->is_unencrypted || trust_allows_cleartext(producer, consumer)) {
        return WSYNC_OK;
    }
    wsync_error obstacle = WSYNC_ERROR_INIT;
    if (ops->check_can_stay_on_host != NULL && producer.network == consumer.network &&
        ops->check_can_stay_on_host(&obstacle) == WSYNC_OK) {
        return WSYNC_OK;
    }
    return error_set(error, WSYNC_ERR_AUTH,
                     "it does not encrypt%s%s, and the %s's security is curve; with security = "
                     "trusted-network at both ends it could run at the network's full speed",
                     obstacle.status != WSYNC_OK ? ", " : "", obstacle.message,
                     consumer.trusts_network ? "producer" : "consumer");
}

void transport_order(bool prefers_reading, transport_kind order[TRANSPORT_COUNT]) {
    size_t first_sent = 0;
    while (!transport_has_receiver((transport_kind)first_sent)) {
        first_sent++;
    }
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        bool moves_up = prefers_reading && transport_has_receiver(kind) &&
                        transport_ops_of(kind)->sender->expose != NULL;
        size_t place = moves_up ? first_sent++ : (size_t)kind;
        memmove(&order[place + 1], &order[place], ((size_t)kind - place) * sizeof(*order));
        order[place] = kind;
    }
}

unsigned transports_where(bool (*passes)(transport_kind kind)) {
    unsigned bits = 0;
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        bits |= (unsigned)passes(kind) << kind;
    }
    return bits;
}

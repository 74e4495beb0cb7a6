/* What an end must know of another before they can share an NCCL communicator. */
#ifndef COMMON_TRANSPORT_NCCL_NCCL_PEER_INFO_H
#define COMMON_TRANSPORT_NCCL_NCCL_PEER_INFO_H

#include "common/base/memory.h"
#include "common/device/device.h"
#include "common/transport/nccl/nccl_settings.h"

typedef struct nccl_peer_info {
    uint64_t version;
    uint64_t host; /* a hash of what NCCL tells hosts apart by */
    gpu_uuid gpu;
    uint64_t generation; /* of the communicator that it is in; 0 for none */
    uint64_t card;       /* a hash of the GPU's place on its bus, which MIG's slices share */
    nccl_settings settings;
} nccl_peer_info;

/* This process's, with no generation. Fails, with the reason, if it cannot use the transport. */
WSYNC_MUST_USE wsync_status nccl_peer_info_own(nccl_peer_info *self, wsync_device gpu,
                                               wsync_error *error);

WSYNC_MUST_USE wsync_status nccl_peer_info_encode(const nccl_peer_info *self, blob *out,
                                                  wsync_error *error);
WSYNC_MUST_USE wsync_status nccl_peer_info_decode(nccl_peer_info *self, span bytes,
                                                  wsync_error *error);

/* Fails, with the remedy, if NCCL would refuse the consumer beside `other`, who is called `who`. */
WSYNC_MUST_USE wsync_status nccl_peer_info_compare(const nccl_peer_info *consumer,
                                                   const nccl_peer_info *other, const char *who,
                                                   wsync_error *error);

#endif

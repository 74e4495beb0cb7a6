/* Collectives by NCCL. Opening and running need the GPU to be current. */
#ifndef COMMON_COLLECTIVE_GPU_NCCL_PATH_H
#define COMMON_COLLECTIVE_GPU_NCCL_PATH_H

#include "common/collective/gpu/gpu_call.h"
#include "common/collective/gpu/nccl.h"

/* Starts zeroed. */
typedef struct nccl_path {
    rounds *rounds;
    group_link *link;
    wsync_device device;
    volatile lane_status *status;
    nccl_communicator *communicator;
    char *scratch;
    bool connected;
    /* Only the link's monitor uses the rest. */
    uint32_t marks; /* status->marks as last seen, and when it changed */
    int64_t marked_at;
    int64_t first_gone_at;
} nccl_path;

/* Collective. Close it after a failure too. `named` is as for nccl_trust_agree. */
WSYNC_MUST_USE wsync_status nccl_path_open(nccl_path *self, rounds *shared, wsync_device device,
                                           lane_status *status, bool named, wsync_error *error);
WSYNC_MUST_USE wsync_status nccl_path_run(nccl_path *self, const gpu_call *queued,
                                          wsync_error *error);
void nccl_path_close(nccl_path *self);

#endif

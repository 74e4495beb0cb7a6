/* The two ways in which a group's GPUs work together. Their functions run with the GPU current. */
#ifndef COMMON_COLLECTIVE_GPU_GPU_PATHS_H
#define COMMON_COLLECTIVE_GPU_GPU_PATHS_H

#include "common/collective/gpu/gpu.h"
#include "common/collective/gpu/nccl.h"
#include "kernels/lanes.h"

/* Our own kernels. Starts zeroed. */
typedef struct lanes_path {
    buffer_set *workspaces; /* NULL unless this is the path in use */
    lane_group group;
    group_algorithm algorithm;
    bool launches_in_step; /* some ranks are threads on one card; the same on all ranks */
} lanes_path;

/* NCCL. Starts zeroed. */
typedef struct nccl_path {
    nccl_communicator *communicator; /* NULL unless this is the path in use */
    char *scratch;
    bool connected;
    uint32_t marks; /* the rest is the watcher's: the count when it last changed, and the time */
    int64_t marked_at;
    int64_t first_gone_at;
} nccl_path;

struct gpu_collectives {
    rounds *rounds;
    group_link *link;
    wsync_device device;
    volatile lane_alarm *alarm;
    device_fence *last_call; /* the last that was not captured */
    device_fence *awaited;
    lanes_path lanes;
    nccl_path nccl;
};

/* Collective. If the ranks cannot map each other, this succeeds with the reason in `outcome`. */
WSYNC_MUST_USE wsync_status lanes_path_open(gpu_collectives *self, group_algorithm algorithm,
                                            wsync_error *outcome, wsync_error *error);
WSYNC_MUST_USE wsync_status lanes_path_run(gpu_collectives *self, const gpu_call *queued,
                                           wsync_error *error);
/* A link_watcher, like the one below. */
void lanes_path_watch(void *context, int64_t now);

/* Collective. */
WSYNC_MUST_USE wsync_status nccl_path_open(gpu_collectives *self, wsync_error *error);
WSYNC_MUST_USE wsync_status nccl_path_run(gpu_collectives *self, const gpu_call *queued,
                                          wsync_error *error);
void nccl_path_watch(void *context, int64_t now);
void nccl_path_close(gpu_collectives *self);

static inline lane_gather gpu_gather_of(const gpu_call *queued) {
    const group_call *call = &queued->call;
    return (lane_gather){.source = call->kind == CALL_BROADCAST ? (int32_t)call->detail : -1,
                         .input = queued->input,
                         .output = queued->output,
                         .size = call->size,
                         .row_size = call->detail};
}

#endif

/* Collectives by our own kernels, between ranks that map each other's GPU memory. Opening and
 * running need the GPU to be current. */
#ifndef COMMON_COLLECTIVE_GPU_LANES_PATH_H
#define COMMON_COLLECTIVE_GPU_LANES_PATH_H

#include "common/collective/gpu/gpu_call.h"

/* Starts zeroed. */
typedef struct lanes_path {
    rounds *rounds;
    group_link *link;
    wsync_device device;
    volatile lane_status *status;
    buffer_set *workspaces; /* NULL unless it is open */
    lane_group group;
    group_algorithm algorithm;
    bool launches_in_step; /* some ranks are threads on one card; the same on all ranks */
} lanes_path;

/* Collective. If the ranks cannot map each other, this succeeds with the reason in `outcome`. */
WSYNC_MUST_USE wsync_status lanes_path_open(lanes_path *self, rounds *shared, wsync_device device,
                                            lane_status *status, group_algorithm algorithm,
                                            wsync_error *outcome, wsync_error *error);
WSYNC_MUST_USE wsync_status lanes_path_run(lanes_path *self, const gpu_call *queued,
                                           bool is_captured, wsync_error *error);
/* Fails the link at once if a kernel has reported a fault. */
WSYNC_MUST_USE wsync_status lanes_path_check(lanes_path *self, wsync_error *error);
/* The last two steps of closing; see gpu.h. */
bool lanes_path_stop(lanes_path *self);
void lanes_path_close(lanes_path *self);

#endif

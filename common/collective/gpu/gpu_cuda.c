/* Chooses a path, and keeps track of the work that is queued on it. */
#include <stdlib.h>

#include "common/base/log.h"
#include "common/collective/gpu/gpu.h"
#include "common/collective/gpu/lanes_path.h"
#include "common/collective/gpu/nccl_path.h"
#include "common/device/cuda_context.h"

struct gpu_collectives {
    rounds *rounds;
    group_link *link;
    wsync_device device;
    lane_status *status;
    device_fence *last_call; /* the last that was not captured */
    device_fence *awaited;
    lanes_path lanes;
    nccl_path nccl;
};

static wsync_status create_resources(gpu_collectives *self, wsync_error *error) {
    const device_ops *ops = device_ops_of(self->device);
    TRY(ops->fence_create(self->device, &self->last_call, error));
    TRY(ops->fence_create(self->device, &self->awaited, error));
    void *pinned = NULL;
    TRY(cuda_status(cudaHostAlloc(&pinned, sizeof(lane_status), cudaHostAllocMapped), self->device,
                    "allocate pinned memory", error));
    self->status = memset(pinned, 0, sizeof(lane_status));
    cudaError_t result = lanes_load_gather();
    if (result == cudaSuccess && self->link->ranks <= LANE_MAX_RANKS) {
        result = lanes_load_reduce(self->link->ranks);
    }
    return cuda_status(result, self->device, "load the collective kernels", error);
}

static wsync_status choose_path(gpu_collectives *self, group_algorithm algorithm,
                                wsync_error *error) {
    wsync_error why_nccl = WSYNC_ERROR_INIT;
    if (algorithm == ALGORITHM_NCCL) {
        error_write(&why_nccl, WSYNC_ERR_UNSUPPORTED, "it was asked for");
    } else if (self->link->ranks > LANE_MAX_RANKS) {
        error_write(&why_nccl, WSYNC_ERR_UNSUPPORTED, "it has over %d ranks", LANE_MAX_RANKS);
    } else if (!rounds_share_memory(self->rounds)) {
        error_write(&why_nccl, WSYNC_ERR_UNSUPPORTED, "its ranks do not share a host's memory");
    } else {
        TRY(lanes_path_open(&self->lanes, self->rounds, self->device, self->status, algorithm,
                            &why_nccl, error));
    }
    if (why_nccl.status == WSYNC_OK) {
        return WSYNC_OK;
    }
    if (self->link->rank == 0) {
        log_write(WSYNC_LOG_INFO, "group %s uses NCCL: %s", self->link->rendezvous.name,
                  why_nccl.message);
    }
    wsync_status status = nccl_path_open(&self->nccl, self->rounds, self->device, self->status,
                                         algorithm == ALGORITHM_NCCL, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "the group needs NCCL (%s)", why_nccl.message);
    }
    return status;
}

wsync_status gpu_open(gpu_collectives **self, rounds *shared, wsync_device device,
                      group_algorithm algorithm, wsync_error *error) {
    TRY(rounds_wait_for_all(shared, &(group_call){.kind = CALL_PREPARE}, 0, error));
    gpu_collectives *made = *self = calloc(1, sizeof *made);
    if (!made) {
        return error_no_memory(error);
    }
    *made = (gpu_collectives){.rounds = shared, .link = shared->link, .device = device};
    cuda_scope scope;
    TRY(cuda_enter(device, &scope, error));
    wsync_status status = create_resources(made, error);
    if (status == WSYNC_OK && made->link->ranks > 1) {
        status = choose_path(made, algorithm, error);
    }
    cuda_leave(&scope);
    return status;
}

/* The group's kernels time out by themselves. This limit is for the caller's own work, which may be
 * queued between them. */
static int64_t longest_wait(const gpu_collectives *self) {
    const settings *values = &self->link->rendezvous.values;
    return values->accept_timeout + 2 * values->timeout;
}

void gpu_drain(gpu_collectives *self) {
    if (self->last_call &&
        device_wait(self->device, self->last_call, longest_wait(self), NULL, NULL) != WSYNC_OK) {
        link_cancel(self->link);
    }
}

bool gpu_stop(gpu_collectives *self) {
    link_set_monitor(self->link, NULL, NULL);
    return self->lanes.workspaces ? lanes_path_stop(&self->lanes) : self->nccl.connected;
}

void gpu_close(gpu_collectives *self) {
    const device_ops *ops = device_ops_of(self->device);
    nccl_path_close(&self->nccl);
    lanes_path_close(&self->lanes);
    ops->fence_destroy(self->device, self->last_call);
    ops->fence_destroy(self->device, self->awaited);
    cuda_scope scope;
    if (self->status && cuda_enter(self->device, &scope, NULL) == WSYNC_OK) {
        cuda_finish(&scope, cudaFreeHost(self->status), self->device, "clean up", NULL);
    }
    free(self);
}

bool gpu_is_capturing(wsync_device device, wsync_stream stream) {
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cuda_scope scope;
    if (cuda_enter(device, &scope, NULL) == WSYNC_OK) {
        cuda_finish(&scope, cudaStreamIsCapturing(stream, &capture), device, "inspect", NULL);
    }
    return capture != cudaStreamCaptureStatusNone;
}

static wsync_status run_path(gpu_collectives *self, const gpu_call *queued, bool is_captured,
                             wsync_error *error) {
    if (self->link->ranks > 1) {
        return self->lanes.workspaces ? lanes_path_run(&self->lanes, queued, is_captured, error)
                                      : nccl_path_run(&self->nccl, queued, error);
    }
    uint64_t size = queued->input == queued->output ? 0 : queued->call.size;
    return device_ops_of(self->device)
        ->copy(self->device, queued->output, queued->input, size, queued->stream, error);
}

wsync_status gpu_run(gpu_collectives *self, const gpu_call *queued, wsync_error *error) {
    TRY(lanes_path_check(&self->lanes, error));
    cuda_scope scope;
    TRY(cuda_enter(self->device, &scope, error));
    bool is_captured = gpu_is_capturing(self->device, queued->stream);
    wsync_status status = run_path(self, queued, is_captured, error);
    if (status == WSYNC_OK && !is_captured) {
        status = device_ops_of(self->device)
                     ->fence_record(self->device, self->last_call, queued->stream, error);
    }
    cuda_leave(&scope);
    return status;
}

wsync_status gpu_synchronize(gpu_collectives *self, wsync_stream stream, wsync_error *error) {
    if (!self->awaited) {
        return WSYNC_OK; /* preparing failed, and the link knows */
    }
    TRY(device_ops_of(self->device)->fence_record(self->device, self->awaited, stream, error));
    TRY(device_wait(self->device, self->awaited, longest_wait(self), &self->link->event_loop.waiter,
                    error));
    return lanes_path_check(&self->lanes, error);
}

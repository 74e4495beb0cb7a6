/* Chooses a path, and keeps track of the work that is queued on it. */
#include <stdlib.h>

#include "common/base/log.h"
#include "common/collective/gpu/gpu_paths.h"
#include "common/device/cuda_context.h"

static const group_call preparation = {.kind = CALL_PREPARE};

static wsync_status equip(gpu_collectives *self, wsync_error *error) {
    const device_ops *ops = device_ops_of(self->device);
    TRY(ops->fence_create(self->device, &self->last_call, error));
    TRY(ops->fence_create(self->device, &self->awaited, error));
    void *alarm = NULL;
    TRY(cuda_status(cudaHostAlloc(&alarm, sizeof(lane_alarm), cudaHostAllocMapped), self->device,
                    "allocate pinned memory", error));
    self->alarm = memset(alarm, 0, sizeof(lane_alarm));
    cudaError_t result = lanes_load_gather();
    if (result == cudaSuccess && self->link->ranks <= LANE_MAX_RANKS) {
        result = lanes_load_reduce(self->link->ranks);
    }
    return cuda_status(result, self->device, "load the collective kernels", error);
}

static wsync_status choose_path(gpu_collectives *self, group_algorithm algorithm,
                                wsync_error *error) {
    wsync_error obstacle = WSYNC_ERROR_INIT;
    if (algorithm == ALGORITHM_NCCL) {
        error_write(&obstacle, WSYNC_ERR_UNSUPPORTED, "it was asked for");
    } else if (self->link->ranks > LANE_MAX_RANKS) {
        error_write(&obstacle, WSYNC_ERR_UNSUPPORTED, "it has over %d ranks", LANE_MAX_RANKS);
    } else if (!rounds_share_memory(self->rounds)) {
        error_write(&obstacle, WSYNC_ERR_UNSUPPORTED, "its ranks do not share a host's memory");
    } else {
        TRY(lanes_path_open(self, algorithm, &obstacle, error));
    }
    if (obstacle.status == WSYNC_OK) {
        link_watch(self->link, lanes_path_watch, self);
        return WSYNC_OK;
    }
    if (self->link->rank == 0) {
        log_write(WSYNC_LOG_INFO, "group %s uses NCCL: %s", self->link->rendezvous.name,
                  obstacle.message);
    }
    wsync_status status = nccl_path_open(self, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "the group needs NCCL (%s)", obstacle.message);
    }
    return status;
}

wsync_status gpu_open(gpu_collectives **self, rounds *shared, wsync_device device,
                      group_algorithm algorithm, wsync_error *error) {
    TRY(rounds_meet(shared, &preparation, 0, error));
    gpu_collectives *made = *self = calloc(1, sizeof *made);
    if (!made) {
        return error_no_memory(error);
    }
    *made = (gpu_collectives){.rounds = shared, .link = shared->link, .device = device};
    cuda_scope scope;
    TRY(cuda_enter(device, &scope, error));
    wsync_status status = equip(made, error);
    if (status == WSYNC_OK && made->link->ranks > 1) {
        status = choose_path(made, algorithm, error);
    }
    cuda_leave(&scope);
    return status;
}

/* The group's kernels have deadlines of their own. This one is for the caller's work among them. */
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
    link_watch(self->link, NULL, NULL);
    buffer_set *workspaces = self->lanes.workspaces;
    if (!workspaces) {
        return self->nccl.connected;
    }
    /* A graph may still be replaying, and must end before its memory goes. */
    self->alarm->hopeless = UINT32_MAX;
    cuda_scope scope;
    if (cuda_enter(self->device, &scope, NULL) == WSYNC_OK) {
        cuda_finish(&scope, cudaDeviceSynchronize(), self->device, "finish", NULL);
    }
    buffer_set_unmap(workspaces);
    return workspaces->exported_from_gpu;
}

void gpu_close(gpu_collectives *self) {
    const device_ops *ops = device_ops_of(self->device);
    nccl_path_close(self);
    buffer_set_destroy(self->lanes.workspaces);
    ops->fence_destroy(self->device, self->last_call);
    ops->fence_destroy(self->device, self->awaited);
    cuda_scope scope;
    if (self->alarm && cuda_enter(self->device, &scope, NULL) == WSYNC_OK) {
        cuda_finish(&scope, cudaFreeHost((void *)self->alarm), self->device, "clean up", NULL);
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

/* The progress thread would find a kernel's report too, but only some milliseconds later. */
static wsync_status heed_alarm(gpu_collectives *self, wsync_error *error) {
    if (!self->lanes.workspaces || self->alarm->report == LANE_HEALTHY) {
        return WSYNC_OK;
    }
    link_watch(self->link, lanes_path_watch, self);
    return link_check(self->link, false, error);
}

static wsync_status run_path(gpu_collectives *self, const gpu_call *queued, wsync_error *error) {
    if (self->link->ranks > 1) {
        return self->lanes.workspaces ? lanes_path_run(self, queued, error)
                                      : nccl_path_run(self, queued, error);
    }
    uint64_t size = queued->input == queued->output ? 0 : queued->call.size;
    return device_ops_of(self->device)
        ->copy(self->device, queued->output, queued->input, size, queued->stream, error);
}

wsync_status gpu_run(gpu_collectives *self, const gpu_call *queued, wsync_error *error) {
    TRY(heed_alarm(self, error));
    cuda_scope scope;
    TRY(cuda_enter(self->device, &scope, error));
    wsync_status status = run_path(self, queued, error);
    if (status == WSYNC_OK && !gpu_is_capturing(self->device, queued->stream)) {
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
    return heed_alarm(self, error);
}

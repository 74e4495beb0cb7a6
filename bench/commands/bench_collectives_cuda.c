/* Timing on a GPU, where a launch from the host would cost more than a small collective. */
#include "bench/commands/bench_collectives_floor.h"
#include "bench/commands/bench_collectives_rank.h"
#include "common/base/memory.h"
#include "common/device/cuda_context.h"
#include "common/device/device.h"

#define GRAPH_SECONDS 0.002

enum {
    MOST_STEPS = 100 /* in one graph */
};

typedef struct replay {
    bench_rank *rank;
    cudaGraphExec_t graph;
} replay;

static wsync_status launch(void *context, wsync_error *error) {
    replay *self = context;
    return cuda_status(cudaGraphLaunch(self->graph, self->rank->stream), self->rank->device,
                       "replay a graph", error);
}

static wsync_status capture(replay *self, bench_step step, void *context, int64_t steps,
                            wsync_error *error) {
    const bench_rank *rank = self->rank;
    TRY(cuda_status(cudaStreamBeginCapture(rank->stream, cudaStreamCaptureModeThreadLocal),
                    rank->device, "begin a capture", error));
    wsync_status status = WSYNC_OK;
    for (int64_t i = 0; i < steps && status == WSYNC_OK; i++) {
        status = step(context, error);
    }
    cudaGraph_t graph = NULL;
    cudaError_t result = cudaStreamEndCapture(rank->stream, &graph);
    if (result == cudaSuccess) {
        result = cudaGraphInstantiate(&self->graph, graph, 0);
        cudaGraphDestroy(graph);
    }
    result = result == cudaSuccess ? cudaGraphUpload(self->graph, rank->stream) : result;
    return status == WSYNC_OK ? cuda_status(result, rank->device, "make a graph", error) : status;
}

/* Processes that take turns on a card need milliseconds for a step, and so get a short graph. */
static wsync_status count_steps(bench_rank *self, bench_step step, void *context, int64_t *steps,
                                wsync_error *error) {
    int64_t start = 0;
    for (int i = 0; i < 2; i++) {
        TRY(wsync_group_barrier(self->group, error));
        start = clock_now();
        TRY(step(context, error));
        TRY(wsync_group_synchronize(self->group, self->stream, error));
    }
    *steps = SMALLER(1 + (int64_t)(GRAPH_SECONDS / clock_seconds(clock_now() - start)), MOST_STEPS);
    wsync_view fewest = {.struct_size = sizeof fewest, .data = steps, .dtype = WSYNC_INT64};
    return wsync_group_all_reduce(self->group, &fewest, NULL, WSYNC_MIN, NULL, error);
}

wsync_status bench_rank_time_replays(bench_rank *self, bench_step step, void *context,
                                     double *seconds, wsync_error *error) {
    int64_t steps = 0;
    TRY(count_steps(self, step, context, &steps, error));
    replay replayed = {.rank = self};
    cuda_scope scope;
    TRY(cuda_enter(self->device, &scope, error));
    wsync_status status = capture(&replayed, step, context, steps, error);
    if (status == WSYNC_OK) { /* so that what is verified comes from the replays */
        status = bench_rank_load(self, self->input.dtype, self->counts[0], error);
    }
    if (status == WSYNC_OK) {
        status = bench_rank_time(self, launch, &replayed, seconds, error);
        *seconds /= (double)steps;
    }
    if (replayed.graph) {
        cudaGraphExecDestroy(replayed.graph);
    }
    cuda_leave(&scope);
    return status;
}

typedef struct floor_run {
    bench_rank *rank;
    void *memory; /* NULL on the ranks that only wait */
    uint64_t size;
} floor_run;

static wsync_status launch_floor(void *context, wsync_error *error) {
    floor_run *self = context;
    const bench_rank *rank = self->rank;
    int ranks = wsync_group_world_size(rank->group);
    return !self->memory ? WSYNC_OK
                         : cuda_status(collectives_floor_launch(self->memory, self->size, ranks,
                                                                rank->stream),
                                       rank->device, "launch the plain kernel", error);
}

wsync_status bench_rank_time_floor(bench_rank *self, uint64_t size, double *seconds,
                                   wsync_error *error) {
    floor_run run = {.rank = self, .size = round_up(size, 16)};
    uint64_t inputs_size = run.size * (uint64_t)wsync_group_world_size(self->group);
    cuda_scope scope;
    TRY(cuda_enter(self->device, &scope, error));
    wsync_status status = WSYNC_OK;
    if (wsync_group_rank(self->group) == 0) {
        status = device_gpus()->ops.allocate(self->device, 2 * inputs_size, &run.memory, error);
    }
    if (run.memory) {
        status = cuda_status(cudaMemsetAsync(run.memory, 0x3c, inputs_size, self->stream),
                             self->device, "fill memory", error);
    }
    if (status == WSYNC_OK) {
        status = bench_rank_time_replays(self, launch_floor, &run, seconds, error);
    }
    device_gpus()->ops.release(self->device, run.memory);
    cuda_leave(&scope);
    return status == WSYNC_OK ? wsync_group_barrier(self->group, error) : status;
}

/* A collective on a GPU's memory, as both paths take it. */
#ifndef COMMON_COLLECTIVE_GPU_GPU_CALL_H
#define COMMON_COLLECTIVE_GPU_GPU_CALL_H

#include "common/collective/buffer_set.h"
#include "kernels/lanes.h"

/* A broadcast, an allgather or an allreduce, whose arguments have been checked. */
typedef struct gpu_call {
    group_call call;
    const char *input;
    char *output;
    const buffer_set *buffers; /* the caller's */
    wsync_stream stream;
} gpu_call;

static inline lane_gather gpu_gather_of(const gpu_call *queued) {
    const group_call *call = &queued->call;
    return (lane_gather){.source = call->kind == CALL_BROADCAST ? (int32_t)call->detail : -1,
                         .input = queued->input,
                         .output = queued->output,
                         .size = call->size,
                         .row_size = call->detail};
}

#endif

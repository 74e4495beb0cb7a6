#include "common/device/cuda_context.h"
#include "common/transport/rdma/gpu_context.h"

static _Thread_local cuda_scope scope;

bool gpu_context_enter(wsync_device gpu) {
    return gpu != WSYNC_CPU && cuda_enter(gpu, &scope, NULL) == WSYNC_OK;
}

void gpu_context_leave(void) {
    cuda_leave(&scope);
}

#include "common/transport/rdma/gpu_context.h"

bool gpu_context_enter(wsync_device gpu) {
    (void)gpu;
    return false;
}

void gpu_context_leave(void) {
}

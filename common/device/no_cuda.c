#include "common/device/backends.h"

static wsync_status count_none(int *count, wsync_error *error) {
    *count = 0;
    return error_set(
        error, WSYNC_ERR_DEVICE,
        "this build has no CUDA support; build it again with nvcc on PATH or in CUDA_HOME");
}

const gpu_backend built_in_gpus = {.count = count_none};

void device_trace_begin(const char *name) {
    (void)name;
}

void device_trace_end(void) {
}

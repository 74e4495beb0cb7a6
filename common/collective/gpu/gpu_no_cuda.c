/* For a build without the toolkit. gpu_open always fails, so the others never get a handle. */
#include "common/collective/gpu/gpu.h"

static wsync_status absent(wsync_error *error) {
    return error_set(error, WSYNC_ERR_DEVICE, "this build has no CUDA support");
}

wsync_status gpu_open(gpu_collectives **self, rounds *shared, wsync_device device,
                      group_algorithm algorithm, wsync_error *error) {
    (void)self, (void)shared, (void)device, (void)algorithm;
    return absent(error);
}

void gpu_drain(gpu_collectives *self) {
    (void)self;
}

bool gpu_stop(gpu_collectives *self) {
    (void)self;
    return false;
}

void gpu_close(gpu_collectives *self) {
    (void)self;
}

bool gpu_is_capturing(wsync_device device, wsync_stream stream) {
    (void)device, (void)stream;
    return false;
}

wsync_status gpu_run(gpu_collectives *self, const gpu_call *queued, wsync_error *error) {
    (void)self, (void)queued;
    return absent(error);
}

wsync_status gpu_synchronize(gpu_collectives *self, wsync_stream stream, wsync_error *error) {
    (void)self, (void)stream;
    return absent(error);
}

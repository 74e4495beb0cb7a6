#include "tests/support/fake_delta.h"

#include <string.h>

#include "tests/support/fake_gpu.h"
#include "tests/support/fake_stream.h"

static delta_changes on_host(delta_changes changes) {
    return (delta_changes){fake_gpu_host_address(changes.counts),
                           fake_gpu_host_address(changes.bytes)};
}

static bool run_search(void *search) {
    delta_find_on_cpu(search, NULL);
    return true;
}

wsync_status fake_find_changes(wsync_device device, const delta_search *search, wsync_stream stream,
                               wsync_error *error) {
    (void)error;
    size_t size = search->run_count * sizeof(delta_run);
    if (size > 0) {
        delta_search *queued = fake_allocate_zeroed(sizeof(*queued) + size);
        *queued = (delta_search){memcpy(queued + 1, search->runs, size), search->run_count,
                                 fake_gpu_host_address(search->fresh),
                                 fake_gpu_host_address(search->base), on_host(search->found)};
        fake_gpu_queue_kernel(device, stream, run_search, queued);
    }
    return WSYNC_OK;
}

static bool run_delta(void *delta) {
    delta_apply_on_cpu(delta, NULL);
    return true;
}

wsync_status fake_apply_changes(wsync_device device, const delta_application *delta,
                                wsync_stream stream, wsync_error *error) {
    (void)error;
    size_t count = delta->target_count;
    delta_application *queued =
        fake_allocate_zeroed(sizeof(*queued) + count * sizeof(delta_target));
    delta_target *targets = (delta_target *)(queued + 1);
    for (size_t i = 0; i < count; i++) {
        targets[i] = delta->targets[i];
        targets[i].address = (uintptr_t)fake_gpu_host_address((void *)targets[i].address);
    }
    *queued = (delta_application){targets, count, on_host(delta->changes)};
    fake_gpu_queue_kernel(device, stream, run_delta, queued);
    return WSYNC_OK;
}

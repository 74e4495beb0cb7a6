#include "tests/end_to_end/harness/place.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "tests/support/testbed.h"

wsync_status place_allocate(wsync_device device, uint64_t size, char **memory, wsync_error *error) {
    void *allocated = NULL;
    if (device == WSYNC_CPU) {
        allocated = aligned_alloc(256, round_up(size, 256));
    } else {
        TRY(device_check(device, error));
        TRY(device_ops_of(device)->allocate(device, size, &allocated, error));
    }
    *memory = allocated;
    return allocated ? WSYNC_OK : error_no_memory(error);
}

void place_release(wsync_device device, char *memory) {
    if (device == WSYNC_CPU) {
        free(memory);
    } else if (memory) {
        device_ops_of(device)->release(device, memory);
    }
}

wsync_status place_stream_create(wsync_device device, wsync_stream *stream, wsync_error *error) {
    TRY(device_check(device, error));
    return device == WSYNC_CPU ? WSYNC_OK : device_gpus()->stream_create(device, stream, error);
}

void place_stream_destroy(wsync_device device, wsync_stream stream) {
    testbed_stream_destroy(device, stream);
}

wsync_status place_finish(wsync_device device, wsync_stream stream, wsync_error *error) {
    (void)error;
    testbed_synchronize(device, stream);
    return WSYNC_OK;
}

wsync_status place_queue_delay(wsync_device device, wsync_stream stream, int64_t duration,
                               wsync_error *error) {
    (void)error;
    if (device == WSYNC_CPU) {
        clock_sleep(duration);
    }
    testbed_queue_delay(device, stream, duration);
    return WSYNC_OK;
}

wsync_status place_queue_copy(wsync_device device, void *target, const void *source, uint64_t size,
                              wsync_stream stream, wsync_error *error) {
    return device_ops_of(device)->copy(device, target, source, size, stream, error);
}

wsync_status place_copy_now(wsync_device device, void *target, const void *source, uint64_t size,
                            wsync_error *error) {
    (void)error;
    testbed_write(device, target, source, size);
    return WSYNC_OK;
}

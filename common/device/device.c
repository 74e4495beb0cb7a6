#include "common/device/device.h"

#include "common/base/memory.h"
#include <sched.h>
#include <string.h>

/* A sleep overshoots by 50 us or more, which would be added to every chunk of an update. */
#define SPIN_DURATION (50 * MILLISECOND)
#define SLEEP_DURATION (200 * MICROSECOND)

static const gpu_backend *installed = &built_in_gpus;

const gpu_backend *device_gpus(void) {
    return installed;
}

void device_install_gpus(const gpu_backend *backend) {
    installed = backend;
}

const device_ops *device_ops_of(wsync_device device) {
    return device == WSYNC_CPU ? &host_ops : &installed->ops;
}

wsync_status device_check(wsync_device device, wsync_error *error) {
    if (device == WSYNC_CPU) {
        return WSYNC_OK;
    }
    if (device < WSYNC_CPU) {
        return error_set(error, WSYNC_ERR_INVALID, "%d is not a device", (int)device);
    }
    int count = 0;
    wsync_status status = installed->count(&count, error);
    if (status == WSYNC_OK && WSYNC_CUDA_ORDINAL(device) >= count) {
        status = error_set(error, WSYNC_ERR_DEVICE, "this process sees only %d GPU%s", count,
                           count == 1 ? "" : "s");
    }
    if (status != WSYNC_OK) {
        error_add_context(error, "cannot use %s", device_name(device).text);
    }
    return status;
}

bool device_find_gpu(const gpu_uuid *uuid, wsync_device *device) {
    int count = 0;
    if (installed->count(&count, NULL) != WSYNC_OK) {
        return false;
    }
    for (int ordinal = 0; ordinal < count; ordinal++) {
        gpu_uuid found;
        if (installed->describe(WSYNC_CUDA(ordinal), &found, NULL, 0, NULL) == WSYNC_OK &&
            memcmp(&found, uuid, sizeof found) == 0) {
            *device = WSYNC_CUDA(ordinal);
            return true;
        }
    }
    return false;
}

wsync_status device_wait(wsync_device device, device_fence *fence, int64_t timeout, waiter *cancel,
                         wsync_error *error) {
    const device_ops *ops = device_ops_of(device);
    int64_t start = clock_now();
    /* The time is read before the query, so a thread that was descheduled does not time out on
     * work that finished meanwhile. */
    for (int64_t last = start, now = start;; last = now, now = clock_now()) {
        /* Time in which this process was stopped counts only in part, since a driver may need the
         * process in order to get on. */
        start += LARGER(now - last - timeout / 4, 0);
        bool passed = false;
        TRY(ops->fence_query(device, fence, &passed, error));
        if (passed) {
            return WSYNC_OK;
        }
        if (now - start >= timeout) {
            return error_set(error, WSYNC_ERR_TIMEOUT, "%s did not finish its queued work in %g s",
                             device_name(device).text, clock_seconds(timeout));
        }
        if (cancel) {
            TRY(waiter_check(cancel, now, error));
        }
        if (now - start < SPIN_DURATION) {
            sched_yield();
        } else {
            clock_sleep(SLEEP_DURATION);
        }
    }
}

wsync_status device_wait_for_stream(wsync_device device, wsync_stream stream, int64_t timeout,
                                    waiter *cancel, wsync_error *error) {
    const device_ops *ops = device_ops_of(device);
    device_fence *fence = NULL;
    TRY(ops->fence_create(device, &fence, error));
    wsync_status status = ops->fence_record(device, fence, stream, error);
    if (status == WSYNC_OK) {
        status = device_wait(device, fence, timeout, cancel, error);
    }
    ops->fence_destroy(device, fence);
    return status;
}

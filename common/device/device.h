/* The host and GPUs behind one table of operations, and waiting for their work. */
#ifndef COMMON_DEVICE_DEVICE_H
#define COMMON_DEVICE_DEVICE_H

#include "common/base/waiter.h"
#include "common/device/backends.h"

/* CUDA, or in a build without it a backend whose `count` fails and says so. */
const gpu_backend *device_gpus(void);
/* Replaces the backend, before any handle is opened. Tests install one that defers its work. */
void device_install_gpus(const gpu_backend *backend);

/* For a GPU, call device_check first. */
const device_ops *device_ops_of(wsync_device device);

/* Fails, with the reason, unless this process can see the device. */
WSYNC_MUST_USE wsync_status device_check(wsync_device device, wsync_error *error);

/* False if no visible GPU has this UUID. */
bool device_find_gpu(const gpu_uuid *uuid, wsync_device *device);

/* Yields between queries for 50 ms, then sleeps. Fails after `timeout`. `cancel` is optional. */
WSYNC_MUST_USE wsync_status device_wait(wsync_device device, device_fence *fence, int64_t timeout,
                                        waiter *cancel, wsync_error *error);
/* The same for all the work that is queued on the stream. */
WSYNC_MUST_USE wsync_status device_wait_for_stream(wsync_device device, wsync_stream stream,
                                                   int64_t timeout, waiter *cancel,
                                                   wsync_error *error);

#endif

#include "common/device/device.h"

#include <stdio.h>

#include "common/device/backends.h"

static const gpu_backend *installed = &built_in_gpus;

const gpu_backend *device_gpus(void) {
    return installed;
}

void device_install_gpus(const gpu_backend *backend) {
    installed = backend;
}

/* The tables that device.c chooses between. */
#ifndef COMMON_DEVICE_BACKENDS_H
#define COMMON_DEVICE_BACKENDS_H

#include "common/device/device.h"

extern const device_ops host_ops;

/* From cuda.c, or from no_cuda.c in a build without the toolkit. */
extern const gpu_backend built_in_gpus;

#endif

/* How messages name a device. */
#ifndef COMMON_DEVICE_DEVICE_NAME_H
#define COMMON_DEVICE_DEVICE_NAME_H

#include <weightsync/types.h>

typedef struct gpu_uuid {
    uint8_t bytes[16];
} gpu_uuid;

typedef struct device_label {
    char text[48];
} device_label;

/* "cpu" or "cuda:0". */
device_label device_name(wsync_device device);
/* "GPU-8f6e...", as nvidia-smi prints it. */
device_label device_uuid_text(const gpu_uuid *uuid);

#endif

#include "common/device/device_name.h"

#include <stdio.h>
#include <string.h>

device_label device_name(wsync_device device) {
    device_label label = {"cpu"};
    if (device != WSYNC_CPU) {
        snprintf(label.text, sizeof label.text, "cuda:%lld", (long long)device - 1);
    }
    return label;
}

device_label device_uuid_text(const gpu_uuid *uuid) {
    device_label label = {"GPU"};
    size_t used = strlen(label.text);
    for (size_t i = 0; i < sizeof uuid->bytes; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        used += (size_t)snprintf(label.text + used, sizeof label.text - used, "%s%02x",
                                 starts_group ? "-" : "", uuid->bytes[i]);
    }
    return label;
}

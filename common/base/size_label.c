#include "common/base/size_label.h"

#include <stdio.h>

#include "common/base/memory.h"

size_label size_label_of(double bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    size_t unit = 0;
    for (; bytes >= 999.95 && unit + 1 < COUNT_OF(units); unit++) {
        bytes /= 1000;
    }
    size_label label;
    snprintf(label.text, sizeof label.text, "%.*f %s", unit > 0, bytes, units[unit]);
    return label;
}

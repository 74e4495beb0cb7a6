#include "common/tensor/region.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const int64_t region_start[WSYNC_MAX_DIMS];

bool shapes_equal(int ndim, const int64_t *shape, int other_ndim, const int64_t *other_shape) {
    if (ndim != other_ndim) {
        return false;
    }
    for (int axis = 0; axis < ndim; axis++) {
        if (shape[axis] != other_shape[axis]) {
            return false;
        }
    }
    return true;
}

bool regions_equal(region a, region b) {
    return shapes_equal(a.ndim, a.shape, b.ndim, b.shape) &&
           shapes_equal(a.ndim, a.offset, b.ndim, b.offset);
}

bool region_contains(region outer, region inner) {
    bool contains = outer.ndim == inner.ndim;
    for (int axis = 0; contains && axis < outer.ndim; axis++) {
        int64_t end = outer.offset[axis] + outer.shape[axis];
        contains = inner.offset[axis] >= outer.offset[axis] && inner.offset[axis] <= end &&
                   inner.shape[axis] >= 0 && inner.shape[axis] <= end - inner.offset[axis];
    }
    return contains;
}

region_label region_describe(region self) {
    region_label label = {"["};
    for (int axis = 0; axis <= self.ndim; axis++) {
        size_t used = strlen(label.text);
        char *rest = label.text + used;
        if (axis == self.ndim) {
            (void)snprintf(rest, sizeof(label.text) - used, "]");
        } else {
            (void)snprintf(rest, sizeof(label.text) - used, "%s%" PRId64 ":%" PRId64,
                           axis > 0 ? ", " : "", self.offset[axis],
                           (int64_t)((uint64_t)self.offset[axis] + (uint64_t)self.shape[axis]));
        }
    }
    return label;
}

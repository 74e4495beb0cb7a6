#include "common/tensor/view.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/tensor/dtype.h"

wsync_status view_check_shape(wsync_dtype dtype, int ndim, const int64_t *shape, uint64_t *bytes,
                              wsync_error *error) {
    if (wsync_dtype_bits(dtype) == 0) {
        return error_set(error, WSYNC_ERR_INVALID, "%d is not a dtype", (int)dtype);
    }
    if (ndim < 0 || ndim > WSYNC_MAX_DIMS) {
        return error_set(error, WSYNC_ERR_INVALID, "it has %d dimensions; the limit is %d", ndim,
                         WSYNC_MAX_DIMS);
    }
    if (ndim > 0 && shape == NULL) {
        return error_set(error, WSYNC_ERR_INVALID, "its shape is NULL");
    }
    if (!dtype_tensor_bytes(dtype, ndim, shape, bytes)) {
        wsync_view view = {.dtype = dtype, .ndim = ndim, .shape = shape};
        return error_set(error, WSYNC_ERR_INVALID,
                         "%s has a negative size, is too large, or does not fill whole bytes",
                         view_describe(&view).text);
    }
    return WSYNC_OK;
}

bool view_is_shard(const wsync_view *view) {
    for (int axis = 0; axis < view->ndim; axis++) {
        if ((view->offset != NULL && view->offset[axis] != 0) ||
            (view->global_shape != NULL && view->global_shape[axis] != view->shape[axis])) {
            return true;
        }
    }
    return false;
}

wsync_status view_check_place(const wsync_view *view, wsync_error *error) {
    uint64_t bytes = 0;
    TRY(view_check_shape(view->dtype, view->ndim, view->shape, &bytes, error));
    if (!view_is_shard(view)) {
        return WSYNC_OK;
    }
    const int64_t *whole = view_whole_shape(view);
    TRY(view_check_shape(view->dtype, view->ndim, whole, &bytes, error));
    if (!region_contains((region){view->ndim, region_start, whole}, region_of_view(view))) {
        return error_set(error, WSYNC_ERR_INVALID, "the shard %s does not lie within %s",
                         region_describe(region_of_view(view)).text,
                         view_describe_whole(view).text);
    }
    if (wsync_dtype_bits(view->dtype) < 8) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "%s is smaller than a byte, so it cannot be cut into shards",
                         wsync_dtype_name(view->dtype));
    }
    return WSYNC_OK;
}

static wsync_status check_layout(const wsync_view *view, bool needs_data, wsync_error *error) {
    uint64_t bytes = 0;
    TRY(view_check_shape(view->dtype, view->ndim, view->shape, &bytes, error));
    if (view->global_shape != NULL || view->offset != NULL) {
        TRY(view_check_place(view, error));
    }
    if (view->device < WSYNC_CPU) {
        return error_set(error, WSYNC_ERR_INVALID, "%d is not a device", (int)view->device);
    }
    if (bytes == 0) {
        return WSYNC_OK;
    }
    if (needs_data && view->data == NULL) {
        return error_set(error, WSYNC_ERR_INVALID, "it has elements, but its data is NULL");
    }
    if (wsync_dtype_bits(view->dtype) < 8 &&
        !strides_are_row_major(view->ndim, view->shape, view->strides)) {
        return error_set(error, WSYNC_ERR_INVALID, "%s must be row-major",
                         wsync_dtype_name(view->dtype));
    }
    int64_t low = 0;
    int64_t high = 0;
    if (!view_extent(view, &low, &high)) {
        return error_set(error, WSYNC_ERR_INVALID, "its strides reach beyond any memory");
    }
    return WSYNC_OK;
}

wsync_status view_check(const wsync_view *view, bool needs_data, wsync_error *error) {
    if (view == NULL || view->struct_size < sizeof(wsync_view)) {
        return error_set(error, WSYNC_ERR_INVALID, "a view must start from WSYNC_VIEW_INIT");
    }
    if (view->name == NULL) {
        return error_set(error, WSYNC_ERR_INVALID, "a view has no name");
    }
    wsync_status status = check_layout(view, needs_data, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "tensor %.300s", view->name);
    }
    return status;
}

bool strides_are_row_major(int ndim, const int64_t *shape, const int64_t *strides) {
    bool row_major = true;
    uint64_t expected = 1;
    for (int axis = ndim - 1; strides != NULL && axis >= 0; axis--) {
        row_major = row_major && (shape[axis] == 1 || (uint64_t)strides[axis] == expected);
        expected *= (uint64_t)shape[axis];
    }
    return row_major || expected == 0;
}

bool view_extent(const wsync_view *view, int64_t *low, int64_t *high) {
    *low = 0;
    if (strides_are_row_major(view->ndim, view->shape, view->strides)) {
        uint64_t bytes = 0;
        bool fits = dtype_tensor_bytes(view->dtype, view->ndim, view->shape, &bytes);
        *high = (int64_t)bytes;
        return fits;
    }
    int64_t size = wsync_dtype_bits(view->dtype) / 8;
    *high = size;
    for (int axis = 0; axis < view->ndim; axis++) {
        int64_t reach = 0;
        int64_t *end = view->strides[axis] < 0 ? low : high;
        if (__builtin_mul_overflow(view->strides[axis], (view->shape[axis] - 1) * size, &reach) ||
            __builtin_add_overflow(*end, reach, end)) {
            return false;
        }
    }
    return *low > -(INT64_C(1) << 60) && *high < INT64_C(1) << 60;
}

/* Elements cannot overlap if each axis's stride exceeds the total reach of the axes with smaller
 * strides. */
bool view_overlaps_itself(const wsync_view *view) {
    if (strides_are_row_major(view->ndim, view->shape, view->strides)) {
        return false;
    }
    for (int axis = 0; axis < view->ndim; axis++) {
        if (view->shape[axis] == 1) {
            continue;
        }
        int64_t stride = llabs(view->strides[axis]);
        int64_t reach = 0;
        for (int other = 0; other < view->ndim; other++) {
            if (other != axis && view->shape[other] > 1 && llabs(view->strides[other]) <= stride) {
                reach += llabs(view->strides[other]) * (view->shape[other] - 1);
            }
        }
        if (stride <= reach) {
            return true;
        }
    }
    return false;
}

view_label view_describe(const wsync_view *view) {
    view_label label;
    size_t used =
        (size_t)snprintf(label.text, sizeof(label.text), "%s [", wsync_dtype_name(view->dtype));
    for (int axis = 0; axis < view->ndim; axis++) {
        used += (size_t)snprintf(label.text + used, sizeof(label.text) - used, "%s%" PRId64,
                                 axis > 0 ? ", " : "", view->shape[axis]);
    }
    (void)snprintf(label.text + used, sizeof(label.text) - used, "]");
    return label;
}

view_label view_describe_whole(const wsync_view *view) {
    return view_describe(
        &(wsync_view){.dtype = view->dtype, .ndim = view->ndim, .shape = view_whole_shape(view)});
}

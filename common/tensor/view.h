/* Checks and arithmetic on one view. */
#ifndef COMMON_TENSOR_VIEW_H
#define COMMON_TENSOR_VIEW_H

#include "common/tensor/region.h"

/* Gives the size of a row-major tensor, or says what is wrong with its dtype or shape. */
WSYNC_MUST_USE wsync_status view_check_shape(wsync_dtype dtype, int ndim, const int64_t *shape,
                                             uint64_t *bytes, wsync_error *error);

/* False if the view is the whole of its tensor. */
bool view_is_shard(const wsync_view *view);
/* Checks its dtype and shape, and that a shard lies within a valid whole. */
WSYNC_MUST_USE wsync_status view_check_place(const wsync_view *view, wsync_error *error);

/* Checks a caller's view. Without `needs_data`, a NULL `data` is allowed. */
WSYNC_MUST_USE wsync_status view_check(const wsync_view *view, bool needs_data, wsync_error *error);

/* NULL strides, and those of a tensor with no elements, are row-major. */
bool strides_are_row_major(int ndim, const int64_t *shape, const int64_t *strides);

/* The bytes that a view with elements touches: from data + *low, up to data + *high. False if that
 * overflows. */
bool view_extent(const wsync_view *view, int64_t *low, int64_t *high);

/* Whether two of the view's elements may share an address. */
bool view_overlaps_itself(const wsync_view *view);

typedef struct view_label {
    char text[400];
} view_label;
/* "bfloat16 [4096, 128]". */
view_label view_describe(const wsync_view *view);
/* The same for the tensor that it is a part of. */
view_label view_describe_whole(const wsync_view *view);

#endif

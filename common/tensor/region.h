/* A box of elements in a whole tensor. */
#ifndef COMMON_TENSOR_REGION_H
#define COMMON_TENSOR_REGION_H

#include "common/base/error.h"

/* Both arrays are borrowed. */
typedef struct region {
    int ndim;
    const int64_t *offset;
    const int64_t *shape;
} region;

/* An offset at the start of any tensor. */
extern const int64_t region_start[WSYNC_MAX_DIMS];

static inline region region_of_view(const wsync_view *view) {
    return (region){view->ndim, view->offset != NULL ? view->offset : region_start, view->shape};
}

static inline const int64_t *view_whole_shape(const wsync_view *view) {
    return view->global_shape != NULL ? view->global_shape : view->shape;
}

bool shapes_equal(int ndim, const int64_t *shape, int other_ndim, const int64_t *other_shape);
bool regions_equal(region a, region b);
/* Whether all of `inner` is in `outer`. The numbers of `inner` may be a peer's. */
bool region_contains(region outer, region inner);

typedef struct region_label {
    char text[400];
} region_label;
/* "[0:128, 64:96]". */
region_label region_describe(region self);

#endif

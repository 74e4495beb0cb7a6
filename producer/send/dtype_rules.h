/* What the `dtype`, `keep_dtype` and `fp8` settings make of each tensor. */
#ifndef PRODUCER_SEND_DTYPE_RULES_H
#define PRODUCER_SEND_DTYPE_RULES_H

#include "common/settings/settings.h"
#include "common/tensor/name_filter.h"

/* Starts zeroed. */
typedef struct dtype_rules {
    wsync_dtype dtype;
    name_filter kept;
    name_filter quantized;
    _Atomic bool allows_unused; /* patterns; the snapshot thread reads it too */
} dtype_rules;

WSYNC_MUST_USE wsync_status dtype_rules_init(dtype_rules *self, const settings *values,
                                             wsync_error *error);
void dtype_rules_destroy(dtype_rules *self);

/* Gives the dtype that the view is sent as, or fails if `fp8` names it and cannot apply. */
WSYNC_MUST_USE wsync_status dtype_rules_apply(const dtype_rules *self, const wsync_view *view,
                                              wsync_dtype *dtype, wsync_error *error);

/* A full update must have some bytes, and unless `allows_unused` a tensor for each pattern. */
WSYNC_MUST_USE wsync_status dtype_rules_check_full(const dtype_rules *self, const manifest *tensors,
                                                   wsync_error *error);

#endif

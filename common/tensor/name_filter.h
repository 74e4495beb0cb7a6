/* A set of tensor names, given exactly or as shell patterns. */
#ifndef COMMON_TENSOR_NAME_FILTER_H
#define COMMON_TENSOR_NAME_FILTER_H

#include "common/tensor/manifest.h"

/* Starts zeroed. Exact names cost one look-up however many there are. */
typedef struct name_filter {
    manifest patterns;   /* only its names are used */
    uint32_t *wildcards; /* the patterns that can match more than themselves */
    size_t wildcard_count;
    size_t wildcard_capacity;
} name_filter;

WSYNC_MUST_USE wsync_status name_filter_add(name_filter *self, span pattern, wsync_error *error);

/* Adds each pattern of a comma-separated list, without the spaces around it. */
WSYNC_MUST_USE wsync_status name_filter_add_list(name_filter *self, const char *list,
                                                 wsync_error *error);

bool name_filter_matches(const name_filter *self, const char *name);

/* The first pattern that matches no name of `tensors`, or NULL. */
const char *name_filter_unused(const name_filter *self, const manifest *tensors);

void name_filter_destroy(name_filter *self);

#endif

/* A set of tensor names, given exactly or as shell patterns. */
#ifndef COMMON_TENSOR_NAME_FILTER_H
#define COMMON_TENSOR_NAME_FILTER_H

#include "common/tensor/manifest.h"

/* A pattern that can match more than itself. */
typedef struct name_wildcard {
    uint32_t pattern;
    uint32_t next; /* with the same key, or NO_TENSOR */
} name_wildcard;

typedef struct name_key {
    uint32_t first; /* in `wildcards` */
    uint32_t count;
} name_key;

/* Starts zeroed. A name costs about the same however many patterns there are: an exact one is
 * looked up, and a wildcard is tried only on names that contain its key, which is a literal part of
 * it. */
typedef struct name_filter {
    manifest patterns; /* only its names are used, like those of `key_texts` */
    name_wildcard *wildcards;
    size_t wildcard_count;
    size_t wildcard_capacity;
    manifest key_texts;
    name_key *keys;
    size_t key_capacity;
    uint64_t key_lengths; /* bit N is set if a key has N + 1 bytes */
    name_key keyless;     /* those that are tried on every name */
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

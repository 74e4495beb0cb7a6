/* A consumer's wants, sorted into patterns. The wants of one pattern ask for the same region of
 * tensors that the producer's ranks divide alike, so they meet the same cells. A model has few. */
#ifndef COMMON_SHARD_WANT_PATTERNS_H
#define COMMON_SHARD_WANT_PATTERNS_H

#include "common/shard/shard_map.h"

typedef struct want {
    uint32_t tensor; /* in the shard map's `tensors` */
    region part;
} want;

typedef struct want_pattern {
    uint32_t first_want;
    uint32_t last_want;
    uint32_t want_count;
} want_pattern;

/* Patterns are numbered as they first appear. It borrows the map and the wants. */
typedef struct want_patterns {
    const shard_map *map;
    const want *wants;
    size_t want_count;
    uint32_t *next; /* for each want: the next of its pattern, or NO_TENSOR */
    want_pattern *all;
    size_t count;
    size_t capacity;
} want_patterns;

/* A wanted element that no rank holds is WSYNC_ERR_MISMATCH. Destroy them whatever the result. */
WSYNC_MUST_USE wsync_status want_patterns_find(want_patterns *self, const shard_map *map,
                                               const want *wants, size_t count, wsync_error *error);
void want_patterns_destroy(want_patterns *self);

#endif

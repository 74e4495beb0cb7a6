/* The types of reduce.h, which its kernels share. */
#ifndef KERNELS_REDUCE_TYPES_H
#define KERNELS_REDUCE_TYPES_H

#include <stdbool.h>
#include <stddef.h>

typedef enum reduce_type {
    REDUCE_FLOAT32,
    REDUCE_FLOAT16,
    REDUCE_BFLOAT16,
    REDUCE_INT32,
    REDUCE_INT64,
    REDUCE_TYPE_COUNT
} reduce_type;

typedef enum reduce_operator {
    REDUCE_SUM,
    REDUCE_MIN,
    REDUCE_MAX
} reduce_operator;

static inline size_t reduce_type_size(reduce_type type) {
    return type == REDUCE_INT64 ? 8 : type == REDUCE_FLOAT16 || type == REDUCE_BFLOAT16 ? 2 : 4;
}

/* Addresses need no alignment. A target is either one of the sources or apart from them all. */
typedef struct reduce_job {
    reduce_type type;
    reduce_operator fold;
    int source_count; /* at least 1 */
    int target_count; /* each gets the same result */
    const char *const *sources;
    char *const *targets;
    bool prefetch_targets; /* prefetch the targets, for writing, instead of the sources */
    size_t size;           /* in bytes: a whole number of elements */
} reduce_job;

#endif

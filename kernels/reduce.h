/* The arithmetic of allreduce, which the CPU and the GPU follow bit for bit.
 *
 * Sources are folded from first to last. Floats are widened to float32, and the result is rounded
 * once, to nearest even; a NaN result has every bit set but the sign. Min and max give NaN if any
 * source has one, and keep the earlier of two equal values. Integer sums wrap. */
#ifndef KERNELS_REDUCE_H
#define KERNELS_REDUCE_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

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

/* From slowest to fastest. A processor that has one has those before it. */
typedef enum reduce_path {
    REDUCE_PORTABLE,
    REDUCE_AVX2,
    REDUCE_AVX512
} reduce_path;

reduce_path reduce_fastest_path(void);

/* Any thread. The thread's rounding and flush-to-zero modes do not affect the result. */
void reduce_on_cpu(const reduce_job *job, reduce_path path);

#ifdef __cplusplus
}
#endif
#endif

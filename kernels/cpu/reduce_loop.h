/* The loop of kernels/reduce.h, written once in the compiler's vector types. A file that includes
 * this first defines VECTOR_BYTES, TARGET (its functions' attributes) and LOOP_NAME, and afterwards
 * the two conversions of float16. */
#ifndef KERNELS_CPU_REDUCE_LOOP_H
#define KERNELS_CPU_REDUCE_LOOP_H

#include <stdint.h>
#include <string.h>

#include "kernels/cpu/reduce_paths.h"

#define VECTOR_OF(type) type __attribute__((vector_size(VECTOR_BYTES)))
#define LOOP_INLINE TARGET static inline __attribute__((always_inline))

typedef VECTOR_OF(uint32_t) words;
typedef VECTOR_OF(uint64_t) long_words;
typedef VECTOR_OF(int32_t) integers;
typedef VECTOR_OF(int64_t) long_integers;
typedef VECTOR_OF(float) floats;

enum {
    LINE_BYTES = 64,
    VECTORS_PER_LINE = LINE_BYTES / VECTOR_BYTES,
    /* The processor's own prefetcher starts slowly, and stops at the end of each page. */
    PREFETCH_BYTES = 512
};

/* One vector of elements, as they accumulate. Only the 16-bit types need the second part. */
typedef struct widened {
    words parts[2];
} widened;

LOOP_INLINE widened widen_float16(words packed);
LOOP_INLINE words narrow_to_float16(widened values);

LOOP_INLINE words choose(words mask, words if_set, words if_clear) {
    return (if_set & mask) | (if_clear & ~mask);
}

LOOP_INLINE words nan_mask(words bits) {
    return (words)((integers)(bits & 0x7FFFFFFFU) > 0x7F800000);
}

LOOP_INLINE words settle_nans(words bits) {
    words mask = nan_mask(bits);
    return choose(mask, mask >> 1, bits);
}

/* The result is in the upper half of each word. */
LOOP_INLINE words round_to_bfloat16(words bits) {
    words mask = nan_mask(bits);
    return choose(mask, mask >> 1, bits + 0x7FFFU + (bits >> 16 & 1U));
}

LOOP_INLINE widened widen(reduce_type type, words packed) {
    if (type == REDUCE_FLOAT16) {
        return widen_float16(packed);
    }
    if (type == REDUCE_BFLOAT16) {
        return (widened){{packed << 16, packed & 0xFFFF0000U}};
    }
    return (widened){{packed, packed}};
}

LOOP_INLINE words narrow(reduce_type type, widened values) {
    words first = values.parts[0];
    words second = values.parts[1];
    if (type == REDUCE_FLOAT16) {
        return narrow_to_float16((widened){{settle_nans(first), settle_nans(second)}});
    }
    if (type == REDUCE_BFLOAT16) {
        return round_to_bfloat16(first) >> 16 | (round_to_bfloat16(second) & 0xFFFF0000U);
    }
    return type == REDUCE_FLOAT32 ? settle_nans(first) : first;
}

LOOP_INLINE words is_less(reduce_type type, words left, words right) {
    if (type == REDUCE_INT32) {
        return (words)((integers)left < (integers)right);
    }
    if (type == REDUCE_INT64) {
        return (words)((long_integers)left < (long_integers)right);
    }
    return (words)((floats)left < (floats)right);
}

LOOP_INLINE words fold_part(reduce_type type, reduce_operator fold, words total, words next) {
    bool is_float = type != REDUCE_INT32 && type != REDUCE_INT64;
    if (fold == REDUCE_SUM) {
        return is_float               ? (words)((floats)total + (floats)next)
               : type == REDUCE_INT32 ? total + next
                                      : (words)((long_words)total + (long_words)next);
    }
    words better = fold == REDUCE_MIN ? is_less(type, next, total) : is_less(type, total, next);
    return choose(is_float ? better | nan_mask(next) : better, next, total);
}

/* Bytes past `size` read as zero. */
LOOP_INLINE words load_vector(const char *line, size_t size, size_t index) {
    words packed = {0};
    size_t start = index * VECTOR_BYTES;
    if (start < size) {
        memcpy(&packed, line + start, size - start < VECTOR_BYTES ? size - start : VECTOR_BYTES);
    }
    return packed;
}

LOOP_INLINE void store_vector(char *line, size_t size, size_t index, words packed) {
    size_t start = index * VECTOR_BYTES;
    if (start < size) {
        memcpy(line + start, &packed, size - start < VECTOR_BYTES ? size - start : VECTOR_BYTES);
    }
}

LOOP_INLINE void fold_line(const reduce_job *job, reduce_type type, reduce_operator fold, size_t at,
                           size_t size) {
    widened totals[VECTORS_PER_LINE];
#pragma GCC unroll 4
    for (size_t i = 0; i < VECTORS_PER_LINE; i++) {
        totals[i] = widen(type, load_vector(job->sources[0] + at, size, i));
    }
    for (int source = 1; source < job->source_count; source++) {
#pragma GCC unroll 4
        for (size_t i = 0; i < VECTORS_PER_LINE; i++) {
            widened next = widen(type, load_vector(job->sources[source] + at, size, i));
            totals[i].parts[0] = fold_part(type, fold, totals[i].parts[0], next.parts[0]);
            totals[i].parts[1] = fold_part(type, fold, totals[i].parts[1], next.parts[1]);
        }
    }
    words results[VECTORS_PER_LINE];
#pragma GCC unroll 4
    for (size_t i = 0; i < VECTORS_PER_LINE; i++) {
        results[i] = narrow(type, totals[i]);
    }
    for (int target = 0; target < job->target_count; target++) {
        char *line = job->targets[target] + at;
#pragma GCC unroll 4
        for (size_t i = 0; i < VECTORS_PER_LINE; i++) {
            store_vector(line, size, i, results[i]);
        }
    }
}

LOOP_INLINE void fold_lines(const reduce_job *given, reduce_type type, reduce_operator fold) {
    const reduce_job job = *given; /* a copy, so that the compiler need not reload it */
    size_t at = 0;
    size_t fetched = 0;
    for (; at + LINE_BYTES <= job.size; at += LINE_BYTES) {
        for (; fetched < at + PREFETCH_BYTES && fetched < job.size; fetched += LINE_BYTES) {
            if (job.prefetch_targets) {
                for (int i = 0; i < job.target_count; i++) {
                    __builtin_prefetch(job.targets[i] + fetched, 1);
                }
            } else {
                for (int i = 0; i < job.source_count; i++) {
                    __builtin_prefetch(job.sources[i] + fetched, 0);
                }
            }
        }
        fold_line(&job, type, fold, at, LINE_BYTES);
    }
    if (at < job.size) {
        fold_line(&job, type, fold, at, job.size - at);
    }
}

LOOP_INLINE void fold_type(const reduce_job *job, reduce_type type) {
    if (job->fold == REDUCE_SUM) {
        fold_lines(job, type, REDUCE_SUM);
    } else if (job->fold == REDUCE_MIN) {
        fold_lines(job, type, REDUCE_MIN);
    } else {
        fold_lines(job, type, REDUCE_MAX);
    }
}

TARGET void LOOP_NAME(const reduce_job *job) {
    switch (job->type) {
    case REDUCE_FLOAT32:
        fold_type(job, REDUCE_FLOAT32);
        break;
    case REDUCE_FLOAT16:
        fold_type(job, REDUCE_FLOAT16);
        break;
    case REDUCE_BFLOAT16:
        fold_type(job, REDUCE_BFLOAT16);
        break;
    case REDUCE_INT32:
        fold_type(job, REDUCE_INT32);
        break;
    default:
        fold_type(job, REDUCE_INT64);
    }
}

#endif

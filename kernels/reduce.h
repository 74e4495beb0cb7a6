/* The arithmetic of allreduce, which the CPU and the GPU follow bit for bit.
 *
 * Sources are folded from first to last. Floats are widened to float32, and the result is rounded
 * once, to nearest even; a NaN result has every bit set but the sign. Min and max give NaN if any
 * source has one, and keep the earlier of two equal values. Integer sums wrap. */
#ifndef KERNELS_REDUCE_H
#define KERNELS_REDUCE_H

#include "kernels/reduce_types.h"

#ifdef __cplusplus
extern "C" {
#endif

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

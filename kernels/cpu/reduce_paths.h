/* The compilations of reduce_loop.h. They expect the default floating-point modes. */
#ifndef KERNELS_CPU_REDUCE_PATHS_H
#define KERNELS_CPU_REDUCE_PATHS_H

#include "kernels/reduce_types.h"

void reduce_portable(const reduce_job *job);

/* Only on x86-64. */
void reduce_avx2(const reduce_job *job);
void reduce_avx512(const reduce_job *job);

#endif

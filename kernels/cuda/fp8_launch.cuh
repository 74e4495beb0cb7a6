/* The FP8 kernel, as the copy's launch calls it. */
#ifndef KERNELS_CUDA_FP8_LAUNCH_CUH
#define KERNELS_CUDA_FP8_LAUNCH_CUH

#include <cuda_runtime.h>

#include "kernels/copy_types.h"

cudaError_t fp8_load_on_cuda();

/* Queues the FP8 boxes of the batch. */
cudaError_t fp8_on_cuda(const copy_launch &launch, cudaStream_t stream);

#endif

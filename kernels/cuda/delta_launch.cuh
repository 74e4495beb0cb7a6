/* What the kernels that find and apply changes share. */
#ifndef KERNELS_CUDA_DELTA_LAUNCH_CUH
#define KERNELS_CUDA_DELTA_LAUNCH_CUH

#include <cuda_runtime.h>

#include "kernels/delta_types.h"

cudaError_t delta_load_apply();

__device__ __forceinline__ uint64_t load_word(const char *at, uint32_t width) {
    return width == 2   ? *reinterpret_cast<const uint16_t *>(at)
           : width == 4 ? *reinterpret_cast<const uint32_t *>(at)
           : width == 1 ? *reinterpret_cast<const uint8_t *>(at)
                        : *reinterpret_cast<const uint64_t *>(at);
}

__device__ __forceinline__ void store_word(char *at, uint32_t width, uint64_t word) {
    if (width == 2) {
        *reinterpret_cast<uint16_t *>(at) = uint16_t(word);
    } else if (width == 4) {
        *reinterpret_cast<uint32_t *>(at) = uint32_t(word);
    } else if (width == 1) {
        *reinterpret_cast<uint8_t *>(at) = uint8_t(word);
    } else {
        *reinterpret_cast<uint64_t *>(at) = word;
    }
}

#endif

/* Lets a kernel start while the one before it in the stream still runs. That hides the gap between
 * two launches, which is a large part of a short kernel's time. */
#ifndef KERNELS_CUDA_EARLY_LAUNCH_CUH
#define KERNELS_CUDA_EARLY_LAUNCH_CUH

#include <atomic>
#include <cuda_runtime.h>

/* A kernel that may be launched early calls this before it touches any memory but its arguments. */
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    cudaGridDependencySynchronize();
#endif
}

/* Once every block has called this, the next kernel's blocks may take room on the GPU. */
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/* A bit for each device that runs code in which await_earlier_kernels does wait. */
extern std::atomic<uint64_t> early_launch_devices; /* defined in copy.cu */

inline uint64_t current_device_bit() {
    int device = 0;
    return cudaGetDevice(&device) == cudaSuccess && device < 64 ? uint64_t{1} << device : 0;
}

/* Takes any kernel that has been loaded on the current device. Graphs can hold early launches from
 * CUDA 12.3 on. */
inline void early_launch_allow(const cudaFuncAttributes &loaded) {
    int driver = 0;
    if (loaded.ptxVersion >= 90 && cudaDriverGetVersion(&driver) == cudaSuccess &&
        driver >= 12030) {
        early_launch_devices |= current_device_bit();
    }
}

inline cudaError_t launch_kernel(const void *kernel, unsigned blocks, unsigned threads,
                                 void *argument, void *stream, bool may_start_early) {
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    bool starts_early = may_start_early && (early_launch_devices & current_device_bit()) != 0;
    cudaLaunchConfig_t shape = {blocks, threads,     0, static_cast<cudaStream_t>(stream),
                                &early, starts_early};
    return cudaLaunchKernelExC(&shape, kernel, &argument);
}

#endif

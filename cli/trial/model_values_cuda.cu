#include "cli/trial/model_values.h"

#include <cuda_runtime.h>

enum {
    BLOCKS = 1024,
    THREADS = 256
};

static __device__ uint32_t first_different;

static __global__ void visit_tensor(model_values tensor, uint32_t tensor_index, bool write) {
    uint32_t elements = model_count(tensor);
    bool differs = false;
    for (uint32_t i = blockIdx.x * THREADS + threadIdx.x; i < elements; i += BLOCKS * THREADS) {
        differs |= model_visit(tensor, i, write);
    }
    if (differs) {
        atomicMin(&first_different, tensor_index);
    }
}

/* A thread for each row of each block, since a tensor has too few scales to fill the card. */
static __global__ void compare_scales(model_values tensor, uint32_t tensor_index) {
    float held = static_cast<const float *>(tensor.data)[blockIdx.x];
    float own = model_row_scale(tensor, blockIdx.x, threadIdx.x);
    if (!__syncthreads_or(own == held) || own > held) {
        atomicMin(&first_different, tensor_index);
    }
}

const char *model_pass_on_gpu(model_pass *pass, int ordinal) {
    cudaError_t status = cudaSetDevice(ordinal);
    if (status == cudaSuccess) {
        status = cudaMemcpyToSymbol(first_different, &pass->first_different, sizeof(uint32_t));
    }
    for (uint32_t t = 0; t < pass->count && status == cudaSuccess; t++) {
        model_values tensor = pass->tensors[t];
        void *arguments[] = {&tensor, &t, &pass->write};
        status = tensor.form == MODEL_SCALES && !pass->write
                     ? cudaLaunchKernel(compare_scales, model_count(tensor), 128, arguments)
                     : cudaLaunchKernel(visit_tensor, BLOCKS, THREADS, arguments);
    }
    if (status == cudaSuccess) {
        status = cudaMemcpyFromSymbol(&pass->first_different, first_different, sizeof(uint32_t));
    }
    return status == cudaSuccess ? NULL : cudaGetErrorString(status);
}

uint64_t model_gpu_memory_in_use(int ordinal) {
    size_t unused = 0;
    size_t total = 0;
    if (cudaSetDevice(ordinal) != cudaSuccess || cudaMemGetInfo(&unused, &total) != cudaSuccess) {
        return 0;
    }
    return total - unused;
}

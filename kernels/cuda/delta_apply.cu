/* Applying changes. A block fetches one tile's list in whole vectors, usually from host memory, and
 * then each thread changes a word. */
#include <string.h>

#include "kernels/cuda/delta_launch.cuh"
#include "kernels/delta.h"

namespace {

constexpr unsigned THREADS = 256;
constexpr size_t CARRIED_TARGETS = 8;

struct apply_arguments {
    delta_changes changes;
    delta_target targets[CARRIED_TARGETS];
};

__global__ void __launch_bounds__(THREADS)
    apply_kernel(const __grid_constant__ apply_arguments arguments) {
    __shared__ uint4 stage[DELTA_TILE_BYTES / sizeof(uint4)];
    __shared__ uint32_t tile_count;

    const delta_target &target = arguments.targets[blockIdx.y];
    const delta_run &run = target.run;
    uint64_t tile = blockIdx.x;
    if (tile >= delta_run_tiles(&run)) {
        return;
    }
    if (threadIdx.x == 0) {
        tile_count = arguments.changes.counts[run.first_tile + tile];
    }
    __syncthreads();
    uint32_t width = run.width;
    bool is_dense = tile_count == DELTA_DENSE;
    uint32_t count = is_dense ? delta_tile_bytes(&run, tile) / width : tile_count;
    uint32_t positions_at = delta_positions_at(count, width);
    uint32_t listed = is_dense ? count * width : positions_at + count * 2;
    const uint4 *list = reinterpret_cast<const uint4 *>(arguments.changes.bytes + run.offset +
                                                        tile * DELTA_TILE_BYTES);
    for (uint32_t vector = threadIdx.x; vector * sizeof(uint4) < listed; vector += THREADS) {
        stage[vector] = list[vector];
    }
    __syncthreads();
    const char *values = reinterpret_cast<const char *>(stage);
    uint64_t first = tile * (DELTA_TILE_BYTES / width);
    for (uint32_t i = threadIdx.x; i < count; i += THREADS) {
        uint64_t position = is_dense ? i : load_word(values + positions_at + i * 2, 2);
        char *word = reinterpret_cast<char *>(delta_address(&target, first + position));
        uint64_t value = load_word(values + i * width, width);
        store_word(word, width, is_dense ? value : value + load_word(word, width));
    }
}

} // namespace

cudaError_t delta_load_apply() {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, apply_kernel);
}

int delta_apply_on_cuda(const delta_application *delta, void *stream) {
    apply_arguments arguments = {delta->changes, {}};
    void *pointers[] = {&arguments};
    cudaError_t status = cudaSuccess;
    for (size_t done = 0; done < delta->target_count && status == cudaSuccess;
         done += CARRIED_TARGETS) {
        dim3 grid(0, unsigned(copy_min(delta->target_count - done, CARRIED_TARGETS)));
        memcpy(arguments.targets, delta->targets + done, grid.y * sizeof(delta_target));
        for (unsigned i = 0; i < grid.y; i++) {
            grid.x = max(grid.x, unsigned(delta_run_tiles(&arguments.targets[i].run)));
        }
        status = cudaLaunchKernel(apply_kernel, grid, THREADS, pointers, 0,
                                  static_cast<cudaStream_t>(stream));
    }
    return status;
}

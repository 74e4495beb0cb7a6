#include "bench/commands/bench_collectives_floor.h"

#include <cuda_runtime.h>

namespace {

constexpr unsigned THREADS = 256;

/* With RANKS known, a thread's loads are all in flight at once. 0 stands for any other number. */
template <int RANKS> __global__ void add_up(float4 *memory, uint64_t packs, int any_ranks) {
    int ranks = RANKS ? RANKS : any_ranks;
    uint64_t index = (uint64_t)blockIdx.x * THREADS + threadIdx.x;
    if (index >= packs) {
        return;
    }
    float4 sum = memory[index];
    for (int rank = 1; rank < ranks; rank++) {
        float4 next = memory[rank * packs + index];
        sum = {sum.x + next.x, sum.y + next.y, sum.z + next.z, sum.w + next.w};
    }
    for (int rank = 0; rank < ranks; rank++) {
        memory[(ranks + rank) * packs + index] = sum;
    }
}

} // namespace

int collectives_floor_launch(void *memory, uint64_t size, int ranks, void *stream) {
    uint64_t packs = size / sizeof(float4);
    auto kernel = ranks == 2   ? add_up<2>
                  : ranks == 4 ? add_up<4>
                  : ranks == 8 ? add_up<8>
                               : add_up<0>;
    void *arguments[] = {&memory, &packs, &ranks};
    return cudaLaunchKernel((void *)kernel, (unsigned)((packs + THREADS - 1) / THREADS), THREADS,
                            arguments, 0, (cudaStream_t)stream);
}

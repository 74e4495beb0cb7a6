/* The search for changes. A block holds one tile of both versions in registers, counts the words
 * that differ, lists them in shared memory, and writes the list out in whole vectors: it usually
 * goes straight to host memory, where scattered small writes would cost a packet each. */
#include <cuda_runtime.h>
#include <string.h>

#include "kernels/cuda/delta_launch.cuh"
#include "kernels/delta.h"

namespace {

constexpr unsigned THREADS = 512;
constexpr unsigned WARP = 32;
constexpr unsigned WARPS = THREADS / WARP;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;
constexpr unsigned VECTOR = sizeof(uint4);
constexpr unsigned TURNS = DELTA_TILE_BYTES / VECTOR / THREADS;
constexpr size_t CARRIED_RUNS = 32;
static_assert(TURNS == 4, "a thread's counts share one 64-bit number, 16 bits each");

struct find_arguments {
    const char *fresh;
    char *base;
    delta_changes found;
    size_t run_count;
    delta_run runs[CARRIED_RUNS];
};

/* A bit for each byte that is not zero. */
__device__ __forceinline__ uint32_t nonzero_bytes(uint32_t bytes) {
    uint32_t tops = (((bytes & 0x7F7F7F7F) + 0x7F7F7F7F) | bytes) & 0x80808080;
    return tops * 0x00204081 >> 28;
}

/* A bit at the first byte of each word that differs, among the first `valid` bytes. */
__device__ __forceinline__ uint32_t changed_words(uint4 a, uint4 b, uint32_t valid,
                                                  uint32_t width) {
    uint32_t mask = nonzero_bytes(a.x ^ b.x) | nonzero_bytes(a.y ^ b.y) << 4 |
                    nonzero_bytes(a.z ^ b.z) << 8 | nonzero_bytes(a.w ^ b.w) << 12;
    mask &= (1U << valid) - 1;
    mask = width >= 2 ? (mask | mask >> 1) & 0x5555 : mask;
    mask = width >= 4 ? (mask | mask >> 2) & 0x1111 : mask;
    return width == 8 ? (mask | mask >> 4) & 0x0101 : mask;
}

/* The bits above the word are those of its neighbours. */
__device__ __forceinline__ uint64_t word_at(uint4 vector, uint32_t byte) {
    uint64_t low = byte < 8 ? vector.x : vector.z;
    uint64_t high = byte < 8 ? vector.y : vector.w;
    return (high << 32 | low) >> byte % 8 * 8;
}

/* Of the four 16-bit counts. */
__device__ __forceinline__ uint32_t add_fields(uint64_t counts) {
    return uint32_t(counts * 0x0001000100010001 >> 48);
}

/* Adds up the counts of this lane and those before it. */
__device__ __forceinline__ uint64_t scan_warp(uint64_t counts) {
    for (unsigned distance = 1; distance < WARP; distance *= 2) {
        uint64_t earlier = __shfl_up_sync(ALL_LANES, counts, distance);
        counts += threadIdx.x % WARP >= distance ? earlier : 0;
    }
    return counts;
}

/* A warp takes neighbouring vectors, so that its changes are neighbours in the list. */
__device__ __forceinline__ uint32_t vector_of(unsigned turn) {
    return (threadIdx.x / WARP * TURNS + turn) * WARP + threadIdx.x % WARP;
}

__global__ void __launch_bounds__(THREADS, 2)
    find_kernel(const __grid_constant__ find_arguments arguments) {
    __shared__ uint4 stage[DELTA_TILE_BYTES / VECTOR];
    __shared__ uint32_t warp_totals[WARPS];

    uint64_t tile = arguments.runs[0].first_tile + blockIdx.x;
    const delta_run &run =
        arguments.runs[delta_find_run(arguments.runs, arguments.run_count, tile)];
    uint32_t width = run.width;
    uint32_t bytes = delta_tile_bytes(&run, tile - run.first_tile);
    uint64_t offset = run.offset + (tile - run.first_tile) * DELTA_TILE_BYTES;
    const uint4 *fresh = reinterpret_cast<const uint4 *>(arguments.fresh + offset);
    uint4 *base = reinterpret_cast<uint4 *>(arguments.base + offset);
    uint4 *found = reinterpret_cast<uint4 *>(arguments.found.bytes + offset);

    uint4 news[TURNS];
    uint4 olds[TURNS];
#pragma unroll
    for (unsigned turn = 0; turn < TURNS; turn++) {
        bool is_inside = vector_of(turn) * VECTOR < bytes;
        news[turn] = is_inside ? __ldcs(fresh + vector_of(turn)) : uint4{};
        olds[turn] = is_inside ? __ldcg(base + vector_of(turn)) : uint4{};
    }
    uint64_t masks = 0;
    uint64_t counts = 0;
#pragma unroll
    for (unsigned turn = 0; turn < TURNS; turn++) {
        uint32_t valid = min(bytes - min(bytes, vector_of(turn) * VECTOR), VECTOR);
        uint32_t mask = changed_words(news[turn], olds[turn], valid, width);
        if (mask != 0) {
            base[vector_of(turn)] = news[turn];
        }
        masks |= uint64_t(mask) << 16 * turn;
        counts |= uint64_t(__popc(mask)) << 16 * turn;
    }
    uint64_t scanned = scan_warp(counts);
    uint64_t turn_totals = __shfl_sync(ALL_LANES, scanned, WARP - 1);
    if (threadIdx.x % WARP == 0) {
        warp_totals[threadIdx.x / WARP] = add_fields(turn_totals);
    }
    __syncthreads();
    uint32_t lane = threadIdx.x % WARP;
    uint32_t other = lane < WARPS ? warp_totals[lane] : 0;
    uint32_t total = __shfl_sync(ALL_LANES, other = uint32_t(scan_warp(other)), WARP - 1);
    uint32_t before = __shfl_sync(ALL_LANES, other, threadIdx.x / WARP) - add_fields(turn_totals);

    bool is_dense = total > delta_most_changes(bytes, width);
    if (threadIdx.x == 0) {
        arguments.found.counts[tile] = uint16_t(is_dense ? DELTA_DENSE : total);
    }
    char *differences = reinterpret_cast<char *>(stage);
    uint32_t positions_at = delta_positions_at(total, width);
#pragma unroll
    for (unsigned turn = 0; turn < TURNS; turn++) {
        if (is_dense) {
            stage[vector_of(turn)] = news[turn];
            continue;
        }
        uint32_t index = before + uint16_t((scanned - counts) >> 16 * turn);
        for (uint32_t mask = uint16_t(masks >> 16 * turn); mask != 0; mask &= mask - 1, index++) {
            uint32_t byte = __ffs(int(mask)) - 1;
            store_word(differences + index * width, width,
                       word_at(news[turn], byte) - word_at(olds[turn], byte));
            store_word(differences + positions_at + index * 2, 2,
                       (vector_of(turn) * VECTOR + byte) >> (__ffs(int(width)) - 1));
        }
        before += uint16_t(turn_totals >> 16 * turn);
    }
    __syncthreads();
    uint32_t listed = is_dense ? bytes : positions_at + total * 2;
    for (uint32_t vector = threadIdx.x; vector * VECTOR < listed; vector += THREADS) {
        found[vector] = stage[vector];
    }
}

} // namespace

int delta_load_on_cuda(void) {
    cudaFuncAttributes attributes;
    cudaError_t status = cudaFuncGetAttributes(&attributes, find_kernel);
    return status == cudaSuccess ? delta_load_apply() : status;
}

int delta_find_on_cuda(const delta_search *search, void *stream) {
    find_arguments arguments = {search->fresh, search->base, search->found, 0, {}};
    void *pointers[] = {&arguments};
    cudaError_t status = cudaSuccess;
    for (size_t done = 0; done < search->run_count && status == cudaSuccess; done += CARRIED_RUNS) {
        arguments.run_count = copy_min(search->run_count - done, CARRIED_RUNS);
        memcpy(arguments.runs, search->runs + done, arguments.run_count * sizeof(delta_run));
        const delta_run *last = &arguments.runs[arguments.run_count - 1];
        uint64_t tiles = last->first_tile + delta_run_tiles(last) - arguments.runs[0].first_tile;
        status = cudaLaunchKernel(find_kernel, unsigned(tiles), THREADS, pointers, 0,
                                  static_cast<cudaStream_t>(stream));
    }
    return status;
}

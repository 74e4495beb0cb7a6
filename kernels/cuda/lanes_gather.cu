/* Allgather and broadcast. */
#include "kernels/cuda/lane.cuh"
#include "kernels/lanes.h"

namespace {

/* For a pack that is misaligned in the output, or that crosses into the next row. */
__device__ __noinline__ void place_bytes(char *target, uint64_t left_in_row, uint64_t row_size,
                                         uint64_t gap, unsigned size, pack value) {
    const uint32_t words[4] = {value.x, value.y, value.z, value.w};
#pragma unroll
    for (unsigned i = 0; i < sizeof(pack); i++) {
        if (i < size) {
            *target++ = (char)(words[i / 4] >> i % 4 * 8);
            if (--left_in_row == 0) {
                target += gap;
                left_in_row = row_size;
            }
        }
    }
}

/* Puts pack `index` of a rank's input where it belongs in the output. */
LANE_INLINE void place(const lane_gather &call, int ranks, int rank, uint64_t index, pack value) {
    uint64_t at = index * sizeof(pack);
    uint64_t row = at < call.row_size ? 0 : at / call.row_size;
    uint64_t column = at - row * call.row_size;
    uint64_t left_in_row = call.row_size - column;
    char *target = call.output + (row * ranks + rank) * call.row_size + column;
    if ((uintptr_t)target % sizeof(pack) == 0 && left_in_row >= sizeof(pack)) {
        *(pack *)target = value;
    } else {
        place_bytes(target, left_in_row, call.row_size, (ranks - 1) * call.row_size,
                    least<uint64_t>(sizeof(pack), call.size - at), value);
    }
}

struct gather_arguments {
    lane_group group;
    lane_gather call;
    uint64_t lane_packs;
};

LANE_INLINE void receive(const gather_arguments &given, const lane &self, uint64_t first,
                         uint32_t packs) {
    const lane_group &group = given.group;
    const lane_gather &call = given.call;
    if (call.source < 0) {
        /* Each rank starts with itself, so that they do not all read from the same one at once. */
        auto rank_of = [&](uint32_t i) { return (int)((i / packs + group.rank) % group.ranks); };
        move_packs(
            packs * group.ranks,
            [&](uint32_t i) { return load_shared(self.incoming(rank_of(i)) + i % packs); },
            [&](uint32_t i, pack value) {
                place(call, group.ranks, rank_of(i), first + i % packs, value);
            });
    } else if (call.source != group.rank) {
        tensor_segment output(call.output, call.size, first, packs);
        move_packs(
            packs, [&](uint32_t i) { return load_shared(self.incoming(call.source) + i); },
            [&](uint32_t i, pack value) { output.store(i, value); });
    }
}

__global__ void __launch_bounds__(LANE_THREADS, 1)
    gather(const __grid_constant__ gather_arguments given) {
    const lane_gather &call = given.call;
    uint32_t most = given.group.half_bytes / sizeof(pack);
    uint64_t first = blockIdx.x * given.lane_packs;
    uint64_t end = least(first + given.lane_packs, packs_in(call.size));
    lane self(given.group, call.signature);
    /* Even an empty call has a round, which compares the signatures. */
    bool healthy = self.enter() && (call.size > 0 || self.wait_for_all());
    for (; healthy && first < end; first += most) {
        uint32_t packs = least<uint64_t>(most, end - first);
        if (call.source < 0 || call.source == given.group.rank) {
            tensor_segment input(call.input, call.size, first, packs);
            pack *outgoing = self.outgoing();
            move_packs(
                packs, [&](uint32_t i) { return input.load(i); },
                [&](uint32_t i, pack value) { outgoing[i] = value; });
        }
        healthy = self.wait_for_all();
        if (healthy) {
            receive(given, self, first, packs);
        }
    }
    self.leave();
}

struct place_arguments {
    lane_gather call;
    const char *segments;
    uint64_t stride;
    uint64_t first;
    uint64_t packs;
};

__global__ void place_pieces(const __grid_constant__ place_arguments given) {
    uint64_t index = (uint64_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (index < given.packs) {
        const pack *segment = (const pack *)(given.segments + blockIdx.y * given.stride);
        place(given.call, (int)gridDim.y, (int)blockIdx.y, given.first + index, segment[index]);
    }
}

__global__ void mark(lane_status *status) {
    volatile uint32_t *marks = &status->marks;
    *marks = *marks + 1;
}

} // namespace

int lanes_load_gather(void) {
    const void *const kernels[] = {(void *)gather, (void *)place_pieces, (void *)mark};
    cudaError_t result = cudaSuccess;
    for (const void *kernel : kernels) {
        cudaFuncAttributes unused;
        result = result ? result : cudaFuncGetAttributes(&unused, kernel);
    }
    return result;
}

int lanes_gather(const lane_group *group, const lane_gather *call, void *stream) {
    gather_arguments given = {*group, *call, 0};
    unsigned blocks = cut_into_lanes(*group, call->size, LANE_THREADS, &given.lane_packs);
    void *arguments[] = {&given};
    return cudaLaunchKernel((void *)gather, blocks, LANE_THREADS, arguments, 0,
                            (cudaStream_t)stream);
}

int lanes_place(const lane_gather *call, int ranks, const char *segments, uint64_t stride,
                uint64_t start, uint64_t size, void *stream) {
    place_arguments given = {*call, segments, stride, start / sizeof(pack), packs_in(size)};
    dim3 blocks((unsigned)((given.packs + LANE_THREADS - 1) / LANE_THREADS), ranks);
    void *arguments[] = {&given};
    return cudaLaunchKernel((void *)place_pieces, blocks, LANE_THREADS, arguments, 0,
                            (cudaStream_t)stream);
}

int lanes_mark(lane_status *status, void *stream) {
    void *arguments[] = {&status};
    return cudaLaunchKernel((void *)mark, 1, 1, arguments, 0, (cudaStream_t)stream);
}

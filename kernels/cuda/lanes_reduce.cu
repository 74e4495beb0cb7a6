/* Allreduce. Kernels are compiled for MOST = 2, 4 and 8 ranks, so that each thread keeps eight
 * loads in flight in registers whatever the group's size. */
#include "kernels/cuda/reduce.cuh"
#include "kernels/lanes.h"

namespace {

struct reduce_arguments {
    lane_group group;
    lane_reduce call;
    uint64_t lane_packs;
};

/* The block folds packs [0, count) of source(rank), and hands each result to `store`. */
template <reduce_type TYPE, int MOST, typename Source, typename Store>
LANE_INLINE void fold_range(const reduce_arguments &given, uint32_t count, Source source,
                            Store store) {
    constexpr unsigned DEPTH = LANE_MAX_RANKS / MOST;
    int ranks = given.group.ranks;
    for (uint32_t first = threadIdx.x; first < count; first += DEPTH * LANE_THREADS) {
        pack values[DEPTH][MOST];
#pragma unroll
        for (unsigned i = 0; i < DEPTH; i++) {
#pragma unroll
            for (int rank = 0; rank < MOST; rank++) {
                if (first + i * LANE_THREADS < count && (rank <= MOST / 2 || rank < ranks)) {
                    values[i][rank] = load_shared(source(rank) + first + i * LANE_THREADS);
                }
            }
        }
#pragma unroll
        for (unsigned i = 0; i < DEPTH; i++) {
            if (first + i * LANE_THREADS < count) {
                store(first + i * LANE_THREADS,
                      fold_packs<TYPE>(values[i], ranks, given.call.fold));
            }
        }
    }
}

/* A part of the tensor that fits in a half. */
struct segment {
    uint64_t first;
    uint32_t packs;
    tensor_segment input;
    tensor_segment output;
};

/* A segment, cut between the ranks. */
struct slices {
    uint32_t stride;
    uint32_t own_first;
    uint32_t own_packs;
    uint32_t other_packs;

    LANE_INLINE slices(const lane_group &group, uint32_t packs)
        : stride(share_of(packs, group.ranks)), own_first(least(stride * group.rank, packs)),
          own_packs(least(stride, packs - own_first)), other_packs(packs - own_packs) {
    }

    /* Counts through the other ranks' packs from the next rank's on, so that the ranks do not all
     * read from the same one at once. */
    LANE_INLINE uint32_t other(uint32_t index) const {
        uint32_t after = other_packs - own_first;
        return index < after ? own_first + own_packs + index : index - after;
    }
};

/* Calls `step` for each segment of the block's lane. After a failure it fills the output with ones,
 * so that a caller who never checks cannot mistake it for a result. */
template <typename Step>
LANE_INLINE void each_piece(const reduce_arguments &given, bool healthy, uint32_t most, Step step) {
    const lane_reduce &call = given.call;
    uint64_t first = blockIdx.x * given.lane_packs;
    uint64_t end = least(first + given.lane_packs, packs_in(call.size));
    for (; first < end; first += most) {
        uint32_t packs = least<uint64_t>(most, end - first);
        segment part = {first,
                        packs,
                        {call.input, call.size, first, packs},
                        {call.output, call.size, first, packs}};
        healthy = healthy && step(part);
        for (uint32_t i = threadIdx.x; !healthy && i < packs; i += blockDim.x) {
            part.output.store(i, {~0U, ~0U, ~0U, ~0U});
        }
    }
}

LANE_INLINE void store_tagged(ulonglong2 *slot, word64 tag, uint32_t low, uint32_t high) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(slot), "l"(tag << 32 | low),
                 "l"(tag << 32 | high)
                 : "memory");
}

/* Whether both words have arrived. */
LANE_INLINE bool load_tagged(const ulonglong2 *slot, uint32_t &low, uint32_t &high) {
    word64 first = 0;
    word64 second = 0;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(first), "=l"(second)
                 : "l"(slot)
                 : "memory");
    low = (uint32_t)first;
    high = (uint32_t)second;
    return (first & second) >> 32 != 0;
}

/* Takes this thread's pack from every other rank, and clears the tags for the round after next. */
template <int MOST, typename Slot>
LANE_INLINE bool take_tagged(const lane_group &group, const lane &self, Slot slot,
                             pack (&values)[MOST]) {
    auto take = [&](int rank) {
        pack &value = values[rank];
        bool low = load_tagged(slot(group.rank, rank, 0), value.x, value.y);
        bool high = load_tagged(slot(group.rank, rank, 1), value.z, value.w);
        return low && high;
    };
    /* Usually all are there by now, and this way the loads overlap. */
    bool arrived[MOST];
#pragma unroll
    for (int rank = 0; rank < MOST; rank++) {
        arrived[rank] = rank >= group.ranks || rank == group.rank || take(rank);
    }
    bool healthy = true;
#pragma unroll
    for (int rank = 0; rank < MOST; rank++) {
        healthy = healthy && (arrived[rank] || self.await(rank, [&] { return take(rank); }));
        if (rank < group.ranks && rank != group.rank) {
            store_tagged(slot(group.rank, rank, 0), 0, 0, 0);
            store_tagged(slot(group.rank, rank, 1), 0, 0, 0);
        }
    }
    return healthy;
}

template <reduce_type TYPE, int MOST>
__global__ void __launch_bounds__(TAGGED_THREADS)
    one_shot_tagged(const __grid_constant__ reduce_arguments given) {
    const lane_group &group = given.group;
    const lane_reduce &call = given.call;
    uint64_t first = blockIdx.x * TAGGED_THREADS;
    bool active = first + threadIdx.x < packs_in(call.size);
    pack own = {};
    if (active) {
        own = tensor_segment(call.input, call.size, first, TAGGED_THREADS).load(threadIdx.x);
    }
    lane self(group, call.signature);
    bool healthy = self.enter();
    uint32_t parity = self.coming_parity();
    auto slot = [&](int reader, int writer, int side) {
        return &self.space(reader)->tagged[blockIdx.x][parity][writer][side][threadIdx.x];
    };
    pack values[MOST];
#pragma unroll
    for (int rank = 0; rank < MOST; rank++) {
        values[rank] = own;
        if (healthy && active && rank < group.ranks && rank != group.rank) {
            store_tagged(slot(rank, group.rank, 0), 1, own.x, own.y);
            store_tagged(slot(rank, group.rank, 1), 1, own.z, own.w);
        }
    }
    /* The round orders nothing here: it compares the signatures, and keeps the ranks in step. */
    healthy = healthy && self.wait_for_all<false>();
    if (active) {
        healthy = healthy && take_tagged(group, self, slot, values);
        tensor_segment(call.output, call.size, first, TAGGED_THREADS)
            .store(threadIdx.x, healthy ? fold_packs<TYPE>(values, group.ranks, call.fold)
                                        : pack{~0U, ~0U, ~0U, ~0U});
    }
    self.leave();
}

template <reduce_type TYPE, int MOST>
__global__ void __launch_bounds__(LANE_THREADS, 1)
    one_shot(const __grid_constant__ reduce_arguments given) {
    lane self(given.group, given.call.signature);
    each_piece(given, self.enter(), given.group.half_bytes / sizeof(pack),
               [&](const segment &part) {
                   pack *outgoing = self.outgoing();
                   move_packs(
                       part.packs, [&](uint32_t i) { return part.input.load(i); },
                       [&](uint32_t i, pack value) { outgoing[i] = value; });
                   if (!self.wait_for_all()) {
                       return false;
                   }
                   fold_range<TYPE, MOST>(
                       given, part.packs, [&](int rank) { return self.incoming(rank); },
                       [&](uint32_t i, pack value) { part.output.store(i, value); });
                   return true;
               });
    self.leave();
}

/* Shows that every rank's kernel has begun. Whatever wrote the inputs ended before that, so this
 * needs no fence, which would cost more than the round itself. */
LANE_INLINE bool await_inputs(lane &self) {
    return self.wait_for_all<false>();
}

/* Copies in what other ranks will reduce; and this rank's slice too unless it is whole packs. */
LANE_INLINE void stage_slices(const lane &self, const segment &part, const slices &cut) {
    pack *outgoing = self.outgoing();
    bool all = part.input.whole < part.packs;
    move_packs(
        all ? part.packs : cut.other_packs,
        [&](uint32_t i) { return part.input.load(all ? i : cut.other(i)); },
        [&](uint32_t i, pack value) { outgoing[all ? i : cut.other(i)] = value; });
}

template <reduce_type TYPE, int MOST>
__global__ void __launch_bounds__(LANE_THREADS, 1)
    two_shot(const __grid_constant__ reduce_arguments given) {
    const lane_group &group = given.group;
    bool staged = given.call.algorithm == LANE_TWO_SHOT;
    lane self(group, given.call.signature);
    bool healthy = self.enter() && (staged || await_inputs(self));
    uint32_t most = group.half_bytes / sizeof(pack) * (staged ? 1 : group.ranks);
    each_piece(given, healthy, most, [&](const segment &part) {
        slices cut(group, part.packs);
        if (staged) {
            stage_slices(self, part, cut);
            if (!self.wait_for_all()) {
                return false;
            }
        }
        auto source = [&](int rank) {
            bool own = rank == group.rank && part.input.whole == part.packs;
            return cut.own_first + (own ? (const pack *)part.input.data
                                    : staged
                                        ? self.incoming(rank)
                                        : (const pack *)given.call.peer_inputs[rank] + part.first);
        };
        pack *outgoing = self.outgoing();
        fold_range<TYPE, MOST>(given, cut.own_packs, source, [&](uint32_t i, pack value) {
            outgoing[i] = value;
            part.output.store(cut.own_first + i, value);
        });
        if (!self.wait_for_all()) {
            return false;
        }
        move_packs(
            cut.other_packs,
            [&](uint32_t i) {
                uint32_t at = cut.other(i);
                return load_shared(self.incoming((int)(at / cut.stride)) + at % cut.stride);
            },
            [&](uint32_t i, pack value) { part.output.store(cut.other(i), value); });
        return true;
    });
    self.leave();
}

/* Only a slice's owner reads and writes it, on every rank, so this works in place too. */
template <reduce_type TYPE, int MOST>
__global__ void __launch_bounds__(LANE_THREADS, 1)
    two_shot_direct(const __grid_constant__ reduce_arguments given) {
    constexpr uint32_t LARGEST_PIECE = 1U << 24;
    const lane_group &group = given.group;
    const lane_reduce &call = given.call;
    lane self(group, call.signature);
    bool healthy = self.enter() && await_inputs(self);
    each_piece(given, healthy, LARGEST_PIECE, [&](const segment &part) {
        slices cut(group, part.packs);
        uint64_t first = part.first + cut.own_first;
        fold_range<TYPE, MOST>(
            given, cut.own_packs,
            [&](int rank) { return (const pack *)call.peer_inputs[rank] + first; },
            [&](uint32_t i, pack value) {
#pragma unroll
                for (int rank = 0; rank < MOST; rank++) {
                    if (rank < group.ranks) {
                        ((pack *)call.peer_outputs[rank])[first + i] = value;
                    }
                }
            });
        return self.wait_for_all();
    });
    self.leave();
}

using reduce_kernel = void (*)(reduce_arguments);

template <reduce_type TYPE, int MOST> reduce_kernel kernel_for(lane_algorithm algorithm) {
    return algorithm == LANE_ONE_SHOT_TAGGED   ? one_shot_tagged<TYPE, MOST>
           : algorithm == LANE_ONE_SHOT        ? one_shot<TYPE, MOST>
           : algorithm == LANE_TWO_SHOT_DIRECT ? two_shot_direct<TYPE, MOST>
                                               : two_shot<TYPE, MOST>;
}

template <reduce_type TYPE> reduce_kernel kernel_for(int ranks, lane_algorithm algorithm) {
    return ranks <= 2   ? kernel_for<TYPE, 2>(algorithm)
           : ranks <= 4 ? kernel_for<TYPE, 4>(algorithm)
                        : kernel_for<TYPE, 8>(algorithm);
}

const void *kernel_for(reduce_type type, int ranks, lane_algorithm algorithm) {
    switch (type) {
    case REDUCE_FLOAT32:
        return (const void *)kernel_for<REDUCE_FLOAT32>(ranks, algorithm);
    case REDUCE_FLOAT16:
        return (const void *)kernel_for<REDUCE_FLOAT16>(ranks, algorithm);
    case REDUCE_BFLOAT16:
        return (const void *)kernel_for<REDUCE_BFLOAT16>(ranks, algorithm);
    case REDUCE_INT32:
        return (const void *)kernel_for<REDUCE_INT32>(ranks, algorithm);
    default:
        return (const void *)kernel_for<REDUCE_INT64>(ranks, algorithm);
    }
}

} // namespace

uint64_t lanes_workspace_size(const lane_group *group) {
    return sizeof(workspace) + 2ULL * group->count * group->half_bytes;
}

int lanes_load_reduce(int ranks) {
    cudaError_t result = cudaSuccess;
    for (int type = 0; type < REDUCE_TYPE_COUNT; type++) {
        for (int algorithm = 0; algorithm <= LANE_TWO_SHOT_DIRECT && !result; algorithm++) {
            cudaFuncAttributes unused;
            result = cudaFuncGetAttributes(
                &unused, kernel_for((reduce_type)type, ranks, (lane_algorithm)algorithm));
        }
    }
    return result;
}

int lanes_reduce(const lane_group *group, const lane_reduce *call, void *stream) {
    reduce_arguments given = {*group, *call, 0};
    bool tagged = call->algorithm == LANE_ONE_SHOT_TAGGED;
    unsigned threads = tagged ? TAGGED_THREADS : LANE_THREADS;
    unsigned blocks = cut_into_lanes(*group, call->size, threads, &given.lane_packs);
    void *arguments[] = {&given};
    return cudaLaunchKernel(kernel_for(call->type, group->ranks, call->algorithm), blocks, threads,
                            arguments, 0, (cudaStream_t)stream);
}

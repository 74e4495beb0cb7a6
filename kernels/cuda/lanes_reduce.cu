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

/* The thread folds pack `first` of source(rank), and those at steps of LANE_THREADS that its
 * registers hold too, if they are below `count`. It hands each result to `store`. */
template <reduce_type TYPE, int MOST, typename Source, typename Store>
LANE_INLINE void fold_once(const reduce_arguments &given, uint32_t first, uint32_t count,
                           Source source, Store store) {
    constexpr unsigned DEPTH = LANE_MAX_RANKS / MOST;
    int ranks = given.group.ranks;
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
            store(first + i * LANE_THREADS, fold_packs<TYPE>(values[i], ranks, given.call.fold));
        }
    }
}

/* The block folds packs [0, count). */
template <reduce_type TYPE, int MOST, typename Source, typename Store>
LANE_INLINE void fold_range(const reduce_arguments &given, uint32_t count, Source source,
                            Store store) {
    constexpr unsigned STEP = LANE_MAX_RANKS / MOST * LANE_THREADS;
    for (uint32_t first = threadIdx.x; first < count; first += STEP) {
        fold_once<TYPE, MOST>(given, first, count, source, store);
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

LANE_INLINE ulonglong2 load_tagged(const ulonglong2 *slot) {
    ulonglong2 words;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(words.x), "=l"(words.y)
                 : "l"(slot)
                 : "memory");
    return words;
}

/* One pack as it travels: four words, each under its tag. */
struct tagged_pack {
    ulonglong2 low;
    ulonglong2 high;

    LANE_INLINE bool has_arrived() const {
        return (low.x & low.y & high.x & high.y) >> 32 != 0;
    }
    LANE_INLINE pack value() const {
        return {(uint32_t)low.x, (uint32_t)low.y, (uint32_t)high.x, (uint32_t)high.y};
    }
};

/* Takes this thread's pack from every other rank, and clears the tags for the round after next. */
template <int MOST, typename Slot>
LANE_INLINE bool take_tagged(const lane_group &group, const lane &self, Slot slot,
                             pack (&values)[MOST]) {
    auto load = [&](int rank) {
        return tagged_pack{load_tagged(slot(group.rank, rank, 0)),
                           load_tagged(slot(group.rank, rank, 1))};
    };
    /* Usually all are there by now. Even the unused slots are loaded, since with a branch around
     * each rank's loads they would not overlap. */
    tagged_pack found[MOST];
#pragma unroll
    for (int rank = 0; rank < MOST; rank++) {
        found[rank] = load(rank);
    }
    bool healthy = true;
#pragma unroll
    for (int rank = 0; rank < MOST; rank++) {
        if (rank < group.ranks && rank != group.rank) {
            healthy = healthy && (found[rank].has_arrived() || self.await(rank, [&] {
                          found[rank] = load(rank);
                          return found[rank].has_arrived();
                      }));
            values[rank] = found[rank].value();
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
    lane self(group, call.signature);
    pack own = {};
    if (active) {
        own = tensor_segment(call.input, call.size, first, TAGGED_THREADS).load(threadIdx.x);
    }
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

/* No rank reads what another has written here, so no round needs a fence. The last one shows that
 * all have read the inputs, which may then be overwritten. A lane's packs fit in its registers. */
template <reduce_type TYPE, int MOST>
__global__ void __launch_bounds__(LANE_THREADS, 1)
    one_shot_from_peers(const __grid_constant__ reduce_arguments given) {
    const lane_reduce &call = given.call;
    uint32_t first = blockIdx.x * (uint32_t)given.lane_packs;
    uint32_t packs = least<uint32_t>(given.lane_packs, call.size / sizeof(pack) - first);
    bool is_aligned = (uintptr_t)call.output % sizeof(pack) == 0;
    bool writes_later = call.input == call.output || !is_aligned;
    lane self(given.group, call.signature);
    bool healthy = self.enter() && await_inputs(self);
    pack *results = writes_later ? self.outgoing() : (pack *)call.output + first;
    if (healthy) {
        fold_once<TYPE, MOST>(
            given, threadIdx.x, packs,
            [&](int rank) { return (const pack *)call.peer_inputs[rank] + first; },
            [&](uint32_t i, pack value) { results[i] = value; });
        /* Each thread has stored what it folded, so its loads are over. */
        __syncthreads();
        healthy = self.wait_for_all<false>();
    }
    for (uint32_t i = threadIdx.x; (writes_later || !healthy) && i < packs; i += blockDim.x) {
        tensor_segment(call.output, call.size, first, packs)
            .store(i, healthy ? results[i] : pack{~0U, ~0U, ~0U, ~0U});
    }
    self.leave();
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
    return algorithm == LANE_ONE_SHOT_TAGGED       ? one_shot_tagged<TYPE, MOST>
           : algorithm == LANE_ONE_SHOT            ? one_shot<TYPE, MOST>
           : algorithm == LANE_ONE_SHOT_FROM_PEERS ? one_shot_from_peers<TYPE, MOST>
           : algorithm == LANE_TWO_SHOT_DIRECT     ? two_shot_direct<TYPE, MOST>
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

uint64_t lanes_from_peers_capacity(const lane_group *group) {
    unsigned depth = group->ranks <= 2 ? 4 : group->ranks <= 4 ? 2 : 1;
    return (uint64_t)group->count * depth * LANE_THREADS * sizeof(pack);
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
    bool is_small =
        call->algorithm == LANE_ONE_SHOT_TAGGED || call->algorithm == LANE_ONE_SHOT_FROM_PEERS;
    unsigned fewest = is_small ? TAGGED_THREADS : LANE_THREADS;
    unsigned blocks = cut_into_lanes(*group, call->size, fewest, &given.lane_packs);
    unsigned threads = least<uint64_t>(LANE_THREADS, (given.lane_packs + 31) / 32 * 32);
    return launch_kernel(kernel_for(call->type, group->ranks, call->algorithm), blocks, threads,
                         &given, stream, true);
}

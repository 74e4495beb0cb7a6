/* One lane of a collective: the workspace's layout, rounds, and moving packs. */
#ifndef KERNELS_CUDA_LANE_CUH
#define KERNELS_CUDA_LANE_CUH

#include <cuda_runtime.h>

#include "kernels/cuda/early_launch.cuh"
#include "kernels/lanes_types.h"

#define LANE_INLINE __device__ __forceinline__

using pack = uint4;
using word64 = unsigned long long;

constexpr unsigned LANE_THREADS = 512;
constexpr unsigned TAGGED_THREADS = LANE_TAGGED_BYTES / sizeof(pack);
constexpr unsigned PACKS_PER_LINE = 128 / sizeof(pack);
/* The count starts just before it wraps round, so that every test covers the wrap. */
constexpr uint32_t ROUND_ORIGIN = 0xFFFFFFF0U;
constexpr word64 LANE_BUSY = 1ULL << 32;

struct lane_state {
    /* Each rank posts its signature in the upper half of a word and its round in the lower. Odd and
     * even rounds have separate words, since a rank may be one round ahead. */
    alignas(128) word64 flags[2][LANE_MAX_RANKS];
    alignas(128) word64 rounds; /* since ROUND_ORIGIN; LANE_BUSY while a kernel has the lane */
};

/* The lanes' halves follow it. */
struct workspace {
    lane_state lanes[LANE_MAX_COUNT];
    alignas(128) uint32_t broken;
    /* Four bytes of data under a tag in each word. The reader zeroes what it has taken. */
    alignas(128) ulonglong2 tagged[LANE_TAGGED_COUNT][2][LANE_MAX_RANKS][2][TAGGED_THREADS];
};

template <typename T> __host__ LANE_INLINE T least(T a, T b) {
    return a < b ? a : b;
}

__host__ LANE_INLINE uint64_t packs_in(uint64_t size) {
    return (size + sizeof(pack) - 1) / sizeof(pack);
}

/* The packs in each of `parts`, in whole cache lines. */
template <typename T> __host__ LANE_INLINE T share_of(T packs, unsigned parts) {
    return (packs + parts * PACKS_PER_LINE - 1) / (parts * PACKS_PER_LINE) * PACKS_PER_LINE;
}

/* Gives the grid's size, and each lane's packs: at least `fewest`, so a small call has few
 * lanes. */
inline unsigned cut_into_lanes(const lane_group &group, uint64_t size, uint64_t fewest,
                               uint64_t *lane_packs) {
    uint64_t even = share_of(packs_in(size), group.count);
    *lane_packs = even > fewest ? even : fewest;
    return size == 0 ? 1 : (unsigned)((packs_in(size) + *lane_packs - 1) / *lane_packs);
}

/* Bypasses the first-level cache, which other ranks' writes do not update. */
LANE_INLINE pack load_shared(const pack *source) {
    return __ldcg(source);
}

static __device__ __noinline__ pack load_bytes(const char *source, unsigned size) {
    word64 halves[2] = {0, 0};
#pragma unroll
    for (unsigned i = 0; i < sizeof(pack); i++) {
        halves[i / 8] |= i < size ? (word64)(unsigned char)source[i] << i % 8 * 8 : 0;
    }
    return {(uint32_t)halves[0], (uint32_t)(halves[0] >> 32), (uint32_t)halves[1],
            (uint32_t)(halves[1] >> 32)};
}

static __device__ __noinline__ void store_bytes(char *target, unsigned size, pack value) {
    const uint32_t words[4] = {value.x, value.y, value.z, value.w};
#pragma unroll
    for (unsigned i = 0; i < sizeof(pack); i++) {
        if (i < size) {
            target[i] = (char)(words[i / 4] >> i % 4 * 8);
        }
    }
}

/* A segment of the caller's tensor, as packs. It may be misaligned, and end inside its last
 * pack. */
struct tensor_segment {
    char *data;
    uint32_t size;
    uint32_t whole; /* how many packs can be moved in one access each */

    LANE_INLINE tensor_segment(const char *tensor, uint64_t tensor_size, uint64_t first_pack,
                               uint32_t packs)
        : data(const_cast<char *>(tensor) + first_pack * sizeof(pack)),
          size(least<uint64_t>(packs * sizeof(pack), tensor_size - first_pack * sizeof(pack))),
          whole((uintptr_t)tensor % sizeof(pack) == 0 ? size / sizeof(pack) : 0) {
    }

    LANE_INLINE pack load(uint32_t index) const {
        uint32_t at = index * sizeof(pack);
        return index < whole ? load_shared((const pack *)data + index)
                             : load_bytes(data + at, size - at);
    }

    LANE_INLINE void store(uint32_t index, pack value) const {
        uint32_t at = index * sizeof(pack);
        if (index < whole) {
            ((pack *)data)[index] = value;
        } else {
            store_bytes(data + at, size - at, value);
        }
    }
};

/* The block moves `count` packs, with several loads in flight in each thread. */
template <typename Load, typename Store>
LANE_INLINE void move_packs(uint32_t count, Load load, Store store) {
    constexpr unsigned DEPTH = 8;
    for (uint32_t first = threadIdx.x; first < count; first += DEPTH * LANE_THREADS) {
        pack values[DEPTH];
#pragma unroll
        for (unsigned i = 0; i < DEPTH; i++) {
            if (first + i * LANE_THREADS < count) {
                values[i] = load(first + i * LANE_THREADS);
            }
        }
#pragma unroll
        for (unsigned i = 0; i < DEPTH; i++) {
            if (first + i * LANE_THREADS < count) {
                store(first + i * LANE_THREADS, values[i]);
            }
        }
    }
}

/* Every thread of the block has one, and calls its methods together unless they say otherwise. */
class lane {
  public:
    /* The kernel touches no memory before this. */
    LANE_INLINE lane(const lane_group &group, uint32_t signature)
        : group(group), signature(signature) {
        await_earlier_kernels();
    }

    /* False if the group has failed. */
    LANE_INLINE bool enter() {
        __shared__ word64 taken;
        bool failed = false;
        if (threadIdx.x == 0) {
            failed = *(volatile uint32_t *)&space(group.rank)->broken != 0;
            word64 rounds = atomicExch(&state(group.rank).rounds, LANE_BUSY);
            if (!failed && rounds == LANE_BUSY) {
                failed = !report(LANE_OVERLAP, group.rank);
            }
            taken = rounds;
        }
        failed = __syncthreads_or(failed);
        round = ROUND_ORIGIN + (uint32_t)taken;
        return !failed;
    }

    LANE_INLINE void leave() const {
        if (threadIdx.x == 0) {
            state(group.rank).rounds = round - ROUND_ORIGIN;
        }
    }

    LANE_INLINE workspace *space(int rank) const {
        return (workspace *)group.workspaces[rank];
    }

    LANE_INLINE uint32_t coming_parity() const {
        return (round + 1) % 2;
    }

    /* What this rank fills for the coming round, and what any rank filled for the last one. */
    LANE_INLINE pack *outgoing() const {
        return half(group.rank, coming_parity());
    }
    LANE_INLINE const pack *incoming(int rank) const {
        return half(rank, round % 2);
    }

    /* One round; false if the group has failed. If ORDERED, what any thread of the lane wrote
     * before is visible after, on every rank: the block's barriers extend one thread's release and
     * acquire to all. */
    template <bool ORDERED = true> LANE_INLINE bool wait_for_all() {
        round++;
        if (ORDERED) {
            __syncthreads();
        }
        bool met = true;
        int peer = (int)threadIdx.x;
        if (peer < group.ranks && peer != group.rank) {
            word64 mine = (word64)signature << 32 | round;
            word64 theirs = 0;
            const word64 *flag = &state(group.rank).flags[round % 2][peer];
            store_flag<ORDERED>(&state(peer).flags[round % 2][group.rank], mine);
            met = await(peer, [&] {
                theirs = load_flag<ORDERED>(flag);
                return (uint32_t)theirs == round;
            });
            if (met && theirs != mine) {
                met = report(LANE_MISMATCH, peer);
            }
        }
        met = __syncthreads_and(met);
        /* Before a round, the next kernel could take the room of a rank that shares the card. */
        let_next_kernel_start();
        return met;
    }

    /* One thread spins until something has arrived from `peer`; false if it gives up. */
    template <typename Arrived> LANE_INLINE bool await(int peer, Arrived arrived) const {
        /* The status is across PCIe, and reading it would slow an ordinary wait. */
        constexpr unsigned SPINS_BETWEEN_CHECKS = 256;
        int64_t deadline = 0;
        for (unsigned spins = 1; !arrived(); spins++) {
            if (spins % SPINS_BETWEEN_CHECKS != 0) {
                continue;
            }
            int64_t now = 0;
            asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
            deadline = deadline == 0 ? now + group.timeout : deadline;
            bool stopped = *(volatile uint32_t *)&space(group.rank)->broken != 0 ||
                           (*(volatile uint32_t *)&group.status->give_up_on >> peer & 1) != 0;
            if (stopped || now > deadline) {
                /* A rank may have posted its last flag just before it left. */
                __threadfence_system();
                return arrived() || report(stopped ? LANE_STOPPED : LANE_TIMEOUT, peer);
            }
        }
        return true;
    }

  private:
    const lane_group &group;
    const uint32_t signature;
    uint32_t round = 0;

    LANE_INLINE lane_state &state(int rank) const {
        return space(rank)->lanes[blockIdx.x];
    }

    LANE_INLINE pack *half(int rank, uint32_t parity) const {
        return (pack *)((char *)(space(rank) + 1) + (blockIdx.x * 2 + parity) * group.half_bytes);
    }

    /* Records the fault for the host, and gives false. A trap would leave the whole CUDA context
     * unusable. */
    LANE_INLINE bool report(lane_fault fault, int failed_rank) const {
        if (atomicExch(&space(group.rank)->broken, 1) == 0) {
            *(volatile uint32_t *)&group.status->report = fault + 256 * failed_rank;
            __threadfence_system();
        }
        return false;
    }

    template <bool RELEASE> static LANE_INLINE void store_flag(word64 *flag, word64 value) {
        if (RELEASE) {
            asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
        } else {
            *(volatile word64 *)flag = value;
        }
    }

    template <bool ACQUIRE> static LANE_INLINE word64 load_flag(const word64 *flag) {
        word64 value = 0;
        if (ACQUIRE) {
            asm volatile("ld.acquire.sys.global.u64 %0, [%1];"
                         : "=l"(value)
                         : "l"(flag)
                         : "memory");
        } else {
            value = *(const volatile word64 *)flag;
        }
        return value;
    }
};

#endif

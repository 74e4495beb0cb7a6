/* The arithmetic of kernels/reduce.h, on packs. */
#ifndef KERNELS_CUDA_REDUCE_CUH
#define KERNELS_CUDA_REDUCE_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/lane.cuh"

/* Each type widens two words of a pack to COUNT values, and narrows them again. */
template <reduce_type TYPE> struct numbers;

template <> struct numbers<REDUCE_FLOAT32> {
    using value = float;
    static constexpr int COUNT = 2;
    static LANE_INLINE void widen(uint2 words, value *values) {
        values[0] = __uint_as_float(words.x);
        values[1] = __uint_as_float(words.y);
    }
    static LANE_INLINE uint32_t bits(value one) {
        return isnan(one) ? 0x7FFFFFFFU : __float_as_uint(one);
    }
    static LANE_INLINE uint2 narrow(const value *values) {
        return {bits(values[0]), bits(values[1])};
    }
};

/* The GPU's conversions already turn every NaN into 0x7FFF. */
template <> struct numbers<REDUCE_FLOAT16> {
    using value = float;
    static constexpr int COUNT = 4;
    static LANE_INLINE void widen(uint2 words, value *values) {
        values[0] = __half2float(__ushort_as_half((unsigned short)words.x));
        values[1] = __half2float(__ushort_as_half((unsigned short)(words.x >> 16)));
        values[2] = __half2float(__ushort_as_half((unsigned short)words.y));
        values[3] = __half2float(__ushort_as_half((unsigned short)(words.y >> 16)));
    }
    static LANE_INLINE uint32_t bits(value low, value high) {
        __half2_raw pair = __floats2half2_rn(low, high);
        return pair.x | (uint32_t)pair.y << 16;
    }
    static LANE_INLINE uint2 narrow(const value *values) {
        return {bits(values[0], values[1]), bits(values[2], values[3])};
    }
};

template <> struct numbers<REDUCE_BFLOAT16> {
    using value = float;
    static constexpr int COUNT = 4;
    static LANE_INLINE void widen(uint2 words, value *values) {
        values[0] = __uint_as_float(words.x << 16);
        values[1] = __uint_as_float(words.x & 0xFFFF0000U);
        values[2] = __uint_as_float(words.y << 16);
        values[3] = __uint_as_float(words.y & 0xFFFF0000U);
    }
    static LANE_INLINE uint32_t bits(value low, value high) {
        __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
        return pair.x | (uint32_t)pair.y << 16;
    }
    static LANE_INLINE uint2 narrow(const value *values) {
        return {bits(values[0], values[1]), bits(values[2], values[3])};
    }
};

template <> struct numbers<REDUCE_INT32> {
    using value = int32_t;
    static constexpr int COUNT = 2;
    static LANE_INLINE void widen(uint2 words, value *values) {
        values[0] = (value)words.x;
        values[1] = (value)words.y;
    }
    static LANE_INLINE uint2 narrow(const value *values) {
        return {(uint32_t)values[0], (uint32_t)values[1]};
    }
};

template <> struct numbers<REDUCE_INT64> {
    using value = int64_t;
    static constexpr int COUNT = 1;
    static LANE_INLINE void widen(uint2 words, value *values) {
        values[0] = (value)((uint64_t)words.y << 32 | words.x);
    }
    static LANE_INLINE uint2 narrow(const value *values) {
        return {(uint32_t)values[0], (uint32_t)((uint64_t)values[0] >> 32)};
    }
};

LANE_INLINE float add(float a, float b) {
    return __fadd_rn(a, b);
}
LANE_INLINE int32_t add(int32_t a, int32_t b) {
    return (int32_t)((uint32_t)a + (uint32_t)b);
}
LANE_INLINE int64_t add(int64_t a, int64_t b) {
    return (int64_t)((uint64_t)a + (uint64_t)b);
}

template <reduce_operator FOLD, typename T> LANE_INLINE T fold_one(T total, T next) {
    if constexpr (FOLD == REDUCE_SUM) {
        return add(total, next);
    } else {
        bool better = FOLD == REDUCE_MIN ? next < total : next > total;
        return better || next != next ? next : total;
    }
}

template <reduce_type TYPE, reduce_operator FOLD, int MOST>
LANE_INLINE pack fold_as(const pack (&packs)[MOST], int ranks) {
    using type = numbers<TYPE>;
    uint2 results[2];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        typename type::value totals[type::COUNT];
#pragma unroll
        for (int rank = 0; rank < MOST; rank++) {
            if (rank <= MOST / 2 || rank < ranks) {
                const pack &from = packs[rank];
                typename type::value next[type::COUNT];
                type::widen(side == 0 ? uint2{from.x, from.y} : uint2{from.z, from.w}, next);
#pragma unroll
                for (int i = 0; i < type::COUNT; i++) {
                    totals[i] = rank == 0 ? next[i] : fold_one<FOLD>(totals[i], next[i]);
                }
            }
        }
        results[side] = type::narrow(totals);
    }
    return {results[0].x, results[0].y, results[1].x, results[1].y};
}

/* Folds the first `ranks` packs, which are more than half of MOST. */
template <reduce_type TYPE, int MOST>
LANE_INLINE pack fold_packs(const pack (&packs)[MOST], int ranks, reduce_operator fold) {
    return fold == REDUCE_SUM   ? fold_as<TYPE, REDUCE_SUM>(packs, ranks)
           : fold == REDUCE_MIN ? fold_as<TYPE, REDUCE_MIN>(packs, ranks)
                                : fold_as<TYPE, REDUCE_MAX>(packs, ranks);
}

#endif

/* A group is the few adjacent elements that one thread handles at a time, packed in registers:
 * loading, casting, digesting and storing it. At the edge of a row only some of its elements are
 * present; the others are zero, and so add nothing to a digest. */
#ifndef KERNELS_CUDA_COPY_GROUP_CUH
#define KERNELS_CUDA_COPY_GROUP_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

#include "kernels/copy_digest.h"

#define DEVICE __device__ __forceinline__

template <unsigned Size>
using bits_of = std::conditional_t<
    Size == 1, unsigned char,
    std::conditional_t<Size == 2, unsigned short,
                       std::conditional_t<Size == 4, unsigned, unsigned long long>>>;

/* A full group is 16 bytes of the wider type. */
COPY_INLINE constexpr unsigned group_elements(unsigned source_size, unsigned target_size) {
    return copy_tile_elements(source_size, target_size) / (COPY_TILE_BYTES / 16);
}

/* The elements of a group from `first` up to `end`; either may lie beyond the group. */
struct presence {
    int first;
    int end;

    DEVICE bool has(int index) const {
        return index >= first && index < end;
    }
    DEVICE bool has_all(int count) const {
        return first <= 0 && end >= count;
    }
};

template <unsigned Size, int Count> struct group {
    static constexpr unsigned bytes = Size * Count;
    static constexpr int word_count = (bytes + 3) / 4;
    uint32_t words[word_count];

    DEVICE bits_of<Size> get(int index) const {
        if constexpr (Size == 8) {
            return words[2 * index] | uint64_t{words[2 * index + 1]} << 32;
        } else {
            return bits_of<Size>(words[index * Size / 4] >> (index * Size % 4 * 8));
        }
    }

    /* The element must still be zero. */
    DEVICE void set(int index, bits_of<Size> bits) {
        words[index * Size / 4] |= uint32_t(bits) << (index * Size % 4 * 8);
        if constexpr (Size == 8) {
            words[2 * index + 1] = uint32_t(bits >> 32);
        }
    }

    DEVICE void load_aligned(uint64_t address) {
        if constexpr (bytes == 16) {
            uint4 vector = __ldcs(reinterpret_cast<const uint4 *>(address));
            memcpy(words, &vector, bytes);
        } else {
            *this = {};
            bits_of<bytes> bits = __ldcs(reinterpret_cast<const bits_of<bytes> *>(address));
            memcpy(words, &bits, bytes);
        }
    }

    DEVICE void store_aligned(uint64_t address) const {
        std::conditional_t<bytes == 16, uint4, bits_of<bytes>> vector;
        memcpy(&vector, words, bytes);
        __stcs(reinterpret_cast<decltype(vector) *>(address), vector);
    }

    DEVICE void gather(uint64_t address, uint64_t step, presence present) {
        *this = {};
#pragma unroll
        for (int i = 0; i < Count; i++, address += step) {
            set(i, present.has(i) ? __ldca(reinterpret_cast<const bits_of<Size> *>(address)) : 0);
        }
    }

    /* A group of several elements must be aligned and dense in the target. */
    DEVICE void store(uint64_t address, presence present) const {
        if (present.has_all(Count)) {
            store_aligned(address);
            return;
        }
#pragma unroll
        for (int i = 0; i < Count; i++) {
            if (present.has(i)) {
                __stwb(reinterpret_cast<bits_of<Size> *>(address) + i, get(i));
            }
        }
    }

    DEVICE uint64_t digest(uint64_t position, uint64_t position_step) const {
        uint64_t sum = 0;
        if (Count == 1 || position_step != 1) {
#pragma unroll
            for (int i = 0; i < Count; i++, position += position_step) {
                sum += digest_element(get(i), Size, position);
            }
            return sum;
        }
        /* Absent elements may lie before the tensor's start, where the offset would wrap. */
        uint64_t key = digest_key(position * Size + 16) - 4 * DIGEST_KEY_STEP;
        unsigned shift = position * Size % 4 * 8;
        uint32_t previous = 0;
#pragma unroll
        for (int i = 0; i < word_count; previous = words[i++], key += DIGEST_KEY_STEP) {
            sum += digest_word(__funnelshift_l(previous, words[i], shift), key);
        }
        return shift ? sum + digest_word(previous >> (32 - shift), key) : sum;
    }
};

/* A group on its way from memory. Nothing waits for the loads until `finish`, so that a thread can
 * have those of several groups in flight. */
template <unsigned Size, int Count> struct pending_group {
    using values = group<Size, Count>;
    values low;
    uint32_t high;
    unsigned shift;

    DEVICE void start(uint64_t address, uint64_t step, presence present) {
        high = 0;
        shift = 0;
        /* Whole words overshoot a misaligned group, which they may do only within the row. */
        int needed = address % 4 ? Count + 3 / Size : Count;
        if (Count == 1 || step != Size || !present.has_all(needed)) {
            low.gather(address, step, present);
        } else if (address % values::bytes == 0) {
            low.load_aligned(address);
        } else {
            const uint32_t *words = reinterpret_cast<const uint32_t *>(address - address % 4);
            shift = address % 4 * 8;
#pragma unroll
            for (int i = 0; i < values::word_count; i++) {
                low.words[i] = __ldca(words + i);
            }
            high = shift ? __ldca(words + values::word_count) : 0;
        }
    }

    DEVICE values finish() const {
        values shifted;
#pragma unroll
        for (int i = 0; i < values::word_count; i++) {
            uint32_t next = i + 1 < values::word_count ? low.words[i + 1] : high;
            shifted.words[i] = __funnelshift_r(low.words[i], next, shift);
        }
        return shifted;
    }
};

template <copy_type Type> DEVICE float to_float(uint32_t bits) {
    if constexpr (Type == COPY_FLOAT16) {
        return __half2float(__ushort_as_half(uint16_t(bits)));
    } else {
        return __uint_as_float(Type == COPY_BFLOAT16 ? bits << 16 : bits);
    }
}

template <copy_type Type> DEVICE uint32_t from_float(float value) {
    if constexpr (Type == COPY_FLOAT16) {
        return __half_as_ushort(__float2half_rn(value));
    } else if constexpr (Type == COPY_BFLOAT16) {
        return __bfloat16_as_ushort(__float2bfloat16_rn(value));
    } else {
        return __float_as_uint(value);
    }
}

/* One instruction narrows two values, as fast as it would one. */
template <copy_type Type> DEVICE uint32_t narrow_pair(float low, float high) {
    uint32_t word;
    if constexpr (Type == COPY_FLOAT16) {
        __half2_raw pair = __floats2half2_rn(low, high);
        memcpy(&word, &pair, 4);
    } else {
        __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
        memcpy(&word, &pair, 4);
    }
    return word;
}

template <copy_type From, copy_type To, unsigned ToSize, unsigned FromSize, int Count>
DEVICE group<ToSize, Count> cast_group(const group<FromSize, Count> &values) {
    if constexpr (From == To) {
        return values;
    } else {
        group<ToSize, Count> cast = {};
        if constexpr (ToSize == 2 && Count > 1) {
#pragma unroll
            for (int i = 0; i < Count; i += 2) {
                cast.words[i / 2] = narrow_pair<To>(to_float<From>(values.get(i)),
                                                    to_float<From>(values.get(i + 1)));
            }
        } else {
#pragma unroll
            for (int i = 0; i < Count; i++) {
                cast.set(i, from_float<To>(to_float<From>(values.get(i))));
            }
        }
        return cast;
    }
}

#endif

/* Comparing 64 words at a time with AVX2. */
#include "kernels/cpu/delta_loops.h"

#ifdef __x86_64__

#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,bmi,popcnt")))

enum {
    STEP_WORDS = 64,
    PREFETCH_DISTANCE = 2048,
    /* A step seldom has more changes than this. Writing this many positions every time avoids a
     * branch that could not be predicted. */
    USUAL_CHANGES = 4
};

AVX2 COPY_INLINE __m256i load(const char *words, size_t vector) {
    return _mm256_loadu_si256((const __m256i *)words + vector);
}

/* A bit for each of 32 words that is equal. */
AVX2 COPY_INLINE uint32_t compare(uint32_t width, const char *fresh, const char *base) {
    if (width == 1) {
        return (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(load(fresh, 0), load(base, 0)));
    }
    if (width == 2) {
        __m256i packed = _mm256_packs_epi16(_mm256_cmpeq_epi16(load(fresh, 0), load(base, 0)),
                                            _mm256_cmpeq_epi16(load(fresh, 1), load(base, 1)));
        return (uint32_t)_mm256_movemask_epi8(_mm256_permute4x64_epi64(packed, 0xD8));
    }
    uint32_t equal = 0;
    for (uint32_t i = 0; i < width; i++) {
        __m256i a = load(fresh, i);
        __m256i b = load(base, i);
        int bits = width == 4 ? _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_cmpeq_epi32(a, b)))
                              : _mm256_movemask_pd(_mm256_castsi256_pd(_mm256_cmpeq_epi64(a, b)));
        equal |= (uint32_t)bits << i * (32 / width);
    }
    return equal;
}

AVX2 COPY_INLINE uint32_t list_words(uint32_t width, const char *fresh, const char *base,
                                     uint32_t words, uint32_t most, uint16_t *positions) {
    uint32_t count = 0;
    uint32_t word = 0;
    for (; words - word >= STEP_WORDS && count <= most; word += STEP_WORDS) {
        size_t at = (size_t)word * width;
        for (size_t line = 0; line < width; line++) {
            __builtin_prefetch(
                (const char *)((uintptr_t)fresh + at + line * 64 + PREFETCH_DISTANCE));
            __builtin_prefetch(
                (const char *)((uintptr_t)base + at + line * 64 + PREFETCH_DISTANCE));
        }
        size_t half = at + (size_t)32 * width;
        uint64_t changed = ~(compare(width, fresh + at, base + at) |
                             (uint64_t)compare(width, fresh + half, base + half) << 32);
        uint16_t *next = positions + count;
        count += (uint32_t)__builtin_popcountll(changed);
        do {
            for (int i = 0; i < USUAL_CHANGES; i++) {
                *next++ = (uint16_t)(word + _tzcnt_u64(changed));
                changed = _blsr_u64(changed);
            }
        } while (changed != 0);
    }
    for (; word < words && count <= most; word++) {
        positions[count] = (uint16_t)word;
        count += delta_load(fresh, word, width) != delta_load(base, word, width);
    }
    return count;
}

AVX2 static uint32_t list(const char *fresh, const char *base, uint32_t words, uint32_t width,
                          uint32_t most, uint16_t *positions) {
    return DELTA_BY_WIDTH(list_words, width, fresh, base, words, most, positions);
}

delta_lister *delta_avx2_lister(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") ? list : NULL;
}

#else

delta_lister *delta_avx2_lister(void) {
    return NULL;
}

#endif

/* The inner loops with AVX2 and F16C. Only these functions are compiled for them, so the library
 * still loads on a processor without. */
#include "kernels/cpu/copy_loops.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>
#include <pthread.h>
#include <string.h>

#include "kernels/copy_digest.h"

#define AVX2 __attribute__((target("avx2,f16c")))

enum {
    LINE = 64,
    PREFETCH_DISTANCE = 2048
};

/* Eight words at a time: the multiplier takes the even ones, then the odd ones. */
typedef struct digest_lanes {
    __m256i even_keys;
    __m256i odd_keys;
    __m256i sums;
} digest_lanes;

AVX2 COPY_INLINE __m256i load(const char *source) {
    return _mm256_loadu_si256((const __m256i *)source);
}

AVX2 COPY_INLINE __m256i add_to_keys(__m256i keys, uint64_t words) {
    uint64_t step = words * DIGEST_KEY_STEP;
    return _mm256_add_epi64(keys, _mm256_set1_epi64x((long long)step));
}

AVX2 COPY_INLINE digest_lanes start_lanes(uint64_t offset) {
    __m256i keys =
        _mm256_setr_epi64x((long long)digest_key(offset), (long long)digest_key(offset + 8),
                           (long long)digest_key(offset + 16), (long long)digest_key(offset + 24));
    return (digest_lanes){keys, add_to_keys(keys, 1), _mm256_setzero_si256()};
}

AVX2 COPY_INLINE __m256i weigh(__m256i words, __m256i keys) {
    __m256i folded = _mm256_xor_si256(keys, _mm256_shuffle_epi32(keys, 0xF5));
    return _mm256_mul_epu32(words, _mm256_or_si256(folded, _mm256_set1_epi64x(1)));
}

AVX2 COPY_INLINE void add_words(digest_lanes *lanes, __m256i words) {
    __m256i terms = _mm256_add_epi64(weigh(words, lanes->even_keys),
                                     weigh(_mm256_srli_epi64(words, 32), lanes->odd_keys));
    lanes->sums = _mm256_add_epi64(lanes->sums, terms);
    lanes->even_keys = add_to_keys(lanes->even_keys, 8);
    lanes->odd_keys = add_to_keys(lanes->odd_keys, 8);
}

AVX2 COPY_INLINE uint64_t sum_lanes(const digest_lanes *lanes) {
    uint64_t sums[4];
    memcpy(sums, &lanes->sums, sizeof sums);
    return sums[0] + sums[1] + sums[2] + sums[3];
}

/* The processor's own prefetcher stops at the end of each page. */
AVX2 COPY_INLINE void prefetch_ahead(const char *source) {
    __builtin_prefetch((const char *)((uintptr_t)source + PREFETCH_DISTANCE));
}

AVX2 COPY_INLINE void move_line(char *target, const char *source, bool bypass_cache) {
    __m256i low = load(source);
    __m256i high = load(source + 32);
    prefetch_ahead(source);
    if (bypass_cache) {
        _mm256_stream_si256((__m256i *)target, low);
        _mm256_stream_si256((__m256i *)target + 1, high);
    } else {
        _mm256_store_si256((__m256i *)target, low);
        _mm256_store_si256((__m256i *)target + 1, high);
    }
}

AVX2 static void move(char *target, const char *source, size_t size, bool bypass_cache) {
    size_t done = 0;
    if (bypass_cache) {
        done = copy_min(-(uintptr_t)target % LINE, size);
        memcpy(target, source, done);
        for (; size - done >= LINE; done += LINE) {
            move_line(target + done, source + done, true);
        }
    }
    memcpy(target + done, source + done, size - done);
}

AVX2 static uint64_t digest(const char *source, size_t size, uint64_t offset) {
    size_t done = copy_min(-offset % 4, size);
    uint64_t sum = done ? copy_portable_loops.digest(source, done, offset) : 0;
    digest_lanes lanes = start_lanes(offset + done);
    for (; size - done >= 32; done += 32) {
        prefetch_ahead(source + done);
        add_words(&lanes, load(source + done));
    }
    sum += sum_lanes(&lanes);
    if (done < size) {
        sum += copy_portable_loops.digest(source + done, size - done, offset + done);
    }
    return sum;
}

/* Stores keep to the target's cache lines and the digest to the tensor's words, so the digest runs
 * up to three bytes ahead. */
AVX2 static uint64_t move_and_digest(char *target, const char *source, size_t size,
                                     bool bypass_cache, uint64_t offset) {
    size_t done = -(uintptr_t)target % LINE;
    size_t lead = -(offset + done) % 4;
    if (size < done + lead + LINE) {
        memcpy(target, source, size);
        return digest(source, size, offset);
    }
    uint64_t sum = 0;
    if (done + lead > 0) {
        memcpy(target, source, done);
        sum = digest(source, done + lead, offset);
    }
    digest_lanes lanes = start_lanes(offset + done + lead);
    for (; size - done >= LINE + lead; done += LINE) {
        add_words(&lanes, load(source + done + lead));
        add_words(&lanes, load(source + done + lead + 32));
        move_line(target + done, source + done, bypass_cache);
    }
    sum += sum_lanes(&lanes);
    if (done < size) {
        memcpy(target + done, source + done, size - done);
        sum += digest(source + done + lead, size - done - lead, offset + done + lead);
    }
    return sum;
}

/* Every NaN becomes the one with all bits but the sign set, which narrows to 0x7FFF. */
AVX2 COPY_INLINE __m256i replace_nans(__m256i floats, __m256i values, int replacement) {
    __m256i magnitudes = _mm256_and_si256(floats, _mm256_set1_epi32(0x7FFFFFFF));
    __m256i is_nan = _mm256_cmpgt_epi32(magnitudes, _mm256_set1_epi32(0x7F800000));
    return _mm256_blendv_epi8(values, _mm256_set1_epi32(replacement), is_nan);
}

AVX2 COPY_INLINE __m256i load_as_float32(const char *source, copy_type type) {
    if (type == COPY_FLOAT32) {
        return load(source);
    }
    __m128i narrow = _mm_loadu_si128((const __m128i *)source);
    if (type == COPY_BFLOAT16) {
        return _mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16);
    }
    __m256i floats = _mm256_castps_si256(_mm256_cvtph_ps(narrow));
    return replace_nans(floats, floats, 0x7FFFFFFF);
}

AVX2 COPY_INLINE __m256i round_to_bfloat16(__m256i floats) {
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(floats, 16), _mm256_set1_epi32(1));
    __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(floats, _mm256_set1_epi32(0x7FFF)), odd);
    return replace_nans(floats, _mm256_srli_epi32(rounded, 16), 0x7FFF);
}

AVX2 COPY_INLINE __m128i round_to_float16(__m256i floats) {
    return _mm256_cvtps_ph(_mm256_castsi256_ps(replace_nans(floats, floats, 0x7FFFFFFF)),
                           _MM_FROUND_TO_NEAREST_INT);
}

AVX2 static void cast(char *target, copy_type target_type, const char *source,
                      copy_type source_type, size_t count) {
    size_t source_half = (size_t)8 * copy_type_size(source_type);
    size_t target_half = (size_t)8 * copy_type_size(target_type);
    for (; count >= 16; count -= 16, source += 2 * source_half, target += 2 * target_half) {
        __m256i low = load_as_float32(source, source_type);
        __m256i high = load_as_float32(source + source_half, source_type);
        prefetch_ahead(source);
        if (target_type == COPY_FLOAT32) {
            _mm256_storeu_si256((__m256i *)target + 1, high);
        } else if (target_type == COPY_BFLOAT16) {
            low = _mm256_packus_epi32(round_to_bfloat16(low), round_to_bfloat16(high));
            low = _mm256_permute4x64_epi64(low, 0xD8);
        } else {
            low = _mm256_set_m128i(round_to_float16(high), round_to_float16(low));
        }
        _mm256_storeu_si256((__m256i *)target, low);
    }
    copy_portable_loops.cast(target, target_type, source, source_type, count);
}

AVX2 COPY_INLINE void interleave(__m256i a, __m256i b, unsigned size, __m256i *pair) {
    if (size == 1) {
        pair[0] = _mm256_unpacklo_epi8(a, b);
        pair[1] = _mm256_unpackhi_epi8(a, b);
    } else if (size == 2) {
        pair[0] = _mm256_unpacklo_epi16(a, b);
        pair[1] = _mm256_unpackhi_epi16(a, b);
    } else if (size == 4) {
        pair[0] = _mm256_unpacklo_epi32(a, b);
        pair[1] = _mm256_unpackhi_epi32(a, b);
    } else {
        pair[0] = _mm256_unpacklo_epi64(a, b);
        pair[1] = _mm256_unpackhi_epi64(a, b);
    }
}

/* Two squares with sides of 16 bytes, one in each half of the registers. Interleaving the first
 * half of a square's lines with the second, log2(side) times, transposes it. */
AVX2 COPY_INLINE void transpose_squares(char *target, ptrdiff_t target_pitch, const char *source,
                                        ptrdiff_t source_pitch, unsigned size) {
    const ptrdiff_t side = 16 / size;
    __m256i lines[2][16];
    int from = 0;
#pragma GCC unroll 16
    for (ptrdiff_t i = 0; i < side; i++) {
        lines[0][i] = _mm256_loadu2_m128i((const __m128i *)(source + (side + i) * source_pitch),
                                          (const __m128i *)(source + i * source_pitch));
    }
#pragma GCC unroll 4
    for (int round = 0; round < 4 - __builtin_ctz(size); round++, from ^= 1) {
#pragma GCC unroll 8
        for (ptrdiff_t i = 0; i < side / 2; i++) {
            interleave(lines[from][i], lines[from][side / 2 + i], size, &lines[from ^ 1][2 * i]);
        }
    }
#pragma GCC unroll 16
    for (ptrdiff_t i = 0; i < side; i++) {
        _mm256_storeu_si256((__m256i *)(target + i * target_pitch), lines[from][i]);
    }
}

AVX2 COPY_INLINE void transpose_sized(char *target, ptrdiff_t target_pitch, const char *source,
                                      ptrdiff_t source_pitch, size_t rows, size_t columns,
                                      unsigned size) {
    const size_t side = 16 / size;
    size_t whole_rows = rows - rows % side;
    for (; columns >= 2 * side; columns -= 2 * side) {
        for (size_t row = 0; row < whole_rows; row += side) {
            transpose_squares(target + (ptrdiff_t)row * target_pitch, target_pitch,
                              source + row * size, source_pitch, size);
        }
        if (whole_rows < rows) {
            copy_portable_loops.transpose(target + (ptrdiff_t)whole_rows * target_pitch,
                                          target_pitch, source + whole_rows * size, source_pitch,
                                          rows - whole_rows, 2 * side, size);
        }
        target += 32;
        source += (ptrdiff_t)(2 * side) * source_pitch;
    }
    copy_portable_loops.transpose(target, target_pitch, source, source_pitch, rows, columns, size);
}

AVX2 static void transpose(char *target, ptrdiff_t target_pitch, const char *source,
                           ptrdiff_t source_pitch, size_t rows, size_t columns, unsigned size) {
    if (size == 1) {
        transpose_sized(target, target_pitch, source, source_pitch, rows, columns, 1);
    } else if (size == 2) {
        transpose_sized(target, target_pitch, source, source_pitch, rows, columns, 2);
    } else if (size == 4) {
        transpose_sized(target, target_pitch, source, source_pitch, rows, columns, 4);
    } else {
        transpose_sized(target, target_pitch, source, source_pitch, rows, columns, 8);
    }
}

static void fence(void) {
    _mm_sfence();
}

static const copy_loops *usable_loops;

/* Once only: a virtual machine takes microseconds to answer CPUID. */
static void ask_processor(void) {
    static const copy_loops loops = {move,      digest, move_and_digest,  cast,
                                     transpose, fence,  fp8_avx2_largest, fp8_avx2_encode};
    unsigned unused = 0;
    unsigned features = 0;
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &unused, &unused, &features, &unused) &&
        (features & bit_F16C)) {
        usable_loops = &loops;
    }
}

const copy_loops *copy_avx2_loops(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, ask_processor);
    return usable_loops;
}

#else

const copy_loops *copy_avx2_loops(void) {
    return NULL;
}

#endif

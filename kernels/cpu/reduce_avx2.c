#ifdef __x86_64__

#include <immintrin.h>

#define VECTOR_BYTES 32
#define TARGET __attribute__((target("avx2,f16c,prfchw")))
#define LOOP_NAME reduce_avx2
#include "kernels/cpu/reduce_loop.h"

LOOP_INLINE widened widen_float16(words packed) {
    return (widened){{(words)_mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)packed)),
                      (words)_mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)packed, 1))}};
}

LOOP_INLINE words narrow_to_float16(widened values) {
    __m128i low = _mm256_cvtps_ph((__m256)values.parts[0], _MM_FROUND_TO_NEAREST_INT);
    __m128i high = _mm256_cvtps_ph((__m256)values.parts[1], _MM_FROUND_TO_NEAREST_INT);
    return (words)_mm256_set_m128i(high, low);
}

#endif

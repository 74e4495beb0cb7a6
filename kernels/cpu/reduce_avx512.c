#ifdef __x86_64__

#include <immintrin.h>

#define VECTOR_BYTES 64
#define TARGET __attribute__((target("avx512f,avx512dq,prfchw")))
#define LOOP_NAME reduce_avx512
#include "kernels/cpu/reduce_loop.h"

LOOP_INLINE widened widen_float16(words packed) {
    return (widened){{(words)_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)packed)),
                      (words)_mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)packed, 1))}};
}

LOOP_INLINE words narrow_to_float16(widened values) {
    __m256i low = _mm512_cvtps_ph((__m512)values.parts[0], _MM_FROUND_TO_NEAREST_INT);
    __m256i high = _mm512_cvtps_ph((__m512)values.parts[1], _MM_FROUND_TO_NEAREST_INT);
    return (words)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

#endif

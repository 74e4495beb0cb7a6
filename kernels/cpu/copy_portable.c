/* The inner loops in plain C, for any little-endian processor and for the edges of vector loops.
 * Casts use integers only, so the thread's rounding and flush-to-zero modes cannot affect them. */
#include <string.h>

#include "kernels/copy_digest.h"
#include "kernels/cpu/copy_loops.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the digest reads little-endian words");

#define FLOAT32_MAGNITUDE 0x7FFFFFFFU
#define FLOAT32_INFINITY 0x7F800000U
#define FLOAT16_INFINITY 0x7C00U
#define NARROW_NAN 0x7FFFU
#define EXPONENT_BIAS_GAP 112U /* between float32 and float16 */

COPY_INLINE uint64_t load(const char *source, unsigned size) {
    uint64_t bits = 0;
    memcpy(&bits, source, size);
    return bits;
}

COPY_INLINE void copy_sized(char *target, ptrdiff_t target_step, const char *source,
                            ptrdiff_t source_step, size_t count, unsigned size) {
#pragma GCC unroll 4
    for (ptrdiff_t i = 0; i < (ptrdiff_t)count; i++) {
        memcpy(target + i * target_step, source + i * source_step, size);
    }
}

void copy_elements(char *target, ptrdiff_t target_step, const char *source, ptrdiff_t source_step,
                   size_t count, unsigned size) {
    if (size == 1) {
        copy_sized(target, target_step, source, source_step, count, 1);
    } else if (size == 2) {
        copy_sized(target, target_step, source, source_step, count, 2);
    } else if (size == 4) {
        copy_sized(target, target_step, source, source_step, count, 4);
    } else {
        copy_sized(target, target_step, source, source_step, count, 8);
    }
}

COPY_INLINE uint64_t digest_sized(const char *source, size_t count, unsigned size,
                                  uint64_t position, uint64_t step) {
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        sum += digest_element(load(source + i * size, size), size, position + i * step);
    }
    return sum;
}

uint64_t copy_digest_elements(const char *source, size_t count, unsigned size, uint64_t position,
                              uint64_t position_step) {
    switch (size) {
    case 1:
        return digest_sized(source, count, 1, position, position_step);
    case 2:
        return digest_sized(source, count, 2, position, position_step);
    case 4:
        return digest_sized(source, count, 4, position, position_step);
    default:
        return digest_sized(source, count, 8, position, position_step);
    }
}

static void move(char *target, const char *source, size_t size, bool bypass_cache) {
    (void)bypass_cache;
    memcpy(target, source, size);
}

static uint64_t digest(const char *source, size_t size, uint64_t offset) {
    size_t done = copy_min(-offset % 4, size);
    uint64_t sum = digest_sized(source, done, 1, offset, 1);
    for (uint64_t key = digest_key(offset + done); size - done >= 4; done += 4) {
        sum += digest_word((uint32_t)load(source + done, 4), key);
        key += DIGEST_KEY_STEP;
    }
    return sum + digest_sized(source + done, size - done, 1, offset + done, 1);
}

/* In pieces, so that the digest reads from the cache. */
static uint64_t move_and_digest(char *target, const char *source, size_t size, bool bypass_cache,
                                uint64_t offset) {
    const size_t piece = 8192;
    uint64_t sum = 0;
    for (size_t done = 0; done < size; done += piece) {
        size_t length = copy_min(piece, size - done);
        move(target + done, source + done, length, bypass_cache);
        sum += digest(source + done, length, offset + done);
    }
    return sum;
}

static uint32_t shift_to_nearest_even(uint32_t bits, unsigned shift) {
    return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static uint32_t narrow_to_bfloat16(uint32_t bits) {
    bool is_nan = (bits & FLOAT32_MAGNITUDE) > FLOAT32_INFINITY;
    return is_nan ? NARROW_NAN : shift_to_nearest_even(bits, 16);
}

static uint32_t narrow_to_float16(uint32_t bits) {
    uint32_t sign = bits >> 16 & 0x8000U;
    uint32_t magnitude = bits & FLOAT32_MAGNITUDE;
    uint32_t exponent = magnitude >> 23;
    if (magnitude > FLOAT32_INFINITY) {
        return NARROW_NAN;
    }
    if (exponent > EXPONENT_BIAS_GAP) {
        uint32_t rounded = shift_to_nearest_even(magnitude - (EXPONENT_BIAS_GAP << 23), 13);
        return sign | (uint32_t)copy_min(rounded, FLOAT16_INFINITY);
    }
    uint32_t shift = EXPONENT_BIAS_GAP + 14 - exponent;
    uint32_t significand = (magnitude & 0x7FFFFFU) | 0x800000U;
    return shift > 24 ? sign : sign | shift_to_nearest_even(significand, shift);
}

static uint32_t widen_float16(uint32_t bits) {
    uint32_t sign = (bits & 0x8000U) << 16;
    uint32_t magnitude = bits & 0x7FFFU;
    if (magnitude >= FLOAT16_INFINITY) {
        return magnitude == FLOAT16_INFINITY ? sign | FLOAT32_INFINITY : FLOAT32_MAGNITUDE;
    }
    if (magnitude == 0) {
        return sign;
    }
    /* A subnormal's leading bit moves up to where the exponent's lowest bit is. */
    uint32_t shift = magnitude < 0x400U ? (uint32_t)__builtin_clz(magnitude) - 21 : 0;
    return sign | ((magnitude << (13 + shift)) + ((EXPONENT_BIAS_GAP - shift) << 23));
}

COPY_INLINE uint32_t load_as_float32(const char *source, copy_type type, size_t index) {
    if (type == COPY_FLOAT32) {
        return (uint32_t)load(source + index * 4, 4);
    }
    uint32_t bits = (uint32_t)load(source + index * 2, 2);
    return type == COPY_BFLOAT16 ? bits << 16 : widen_float16(bits);
}

static void cast(char *target, copy_type target_type, const char *source, copy_type source_type,
                 size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = load_as_float32(source, source_type, i);
        if (target_type == COPY_FLOAT32) {
            memcpy(target + i * 4, &bits, 4);
        } else {
            uint16_t narrow = (uint16_t)(target_type == COPY_BFLOAT16 ? narrow_to_bfloat16(bits)
                                                                      : narrow_to_float16(bits));
            memcpy(target + i * 2, &narrow, 2);
        }
    }
}

static void transpose(char *target, ptrdiff_t target_pitch, const char *source,
                      ptrdiff_t source_pitch, size_t rows, size_t columns, unsigned size) {
    for (size_t column = 0; column < columns; column++) {
        copy_elements(target + column * size, target_pitch,
                      source + (ptrdiff_t)column * source_pitch, size, rows, size);
    }
}

static void fence(void) {
    /* Plain stores need no fence: whatever tells another process that they are done orders them. */
}

const copy_loops copy_portable_loops = {
    move,      digest, move_and_digest,      cast,
    transpose, fence,  fp8_portable_largest, fp8_portable_encode};

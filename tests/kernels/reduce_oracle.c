#include "tests/kernels/reduce_oracle.h"

#include <math.h>

#include "common/base/memory.h"

enum {
    PERIOD = 1021
};

typedef struct format {
    int bits;
    int fraction_bits; /* 0 for an integer */
    int bias;
} format;

static format format_of(wsync_dtype dtype) {
    return dtype == WSYNC_FLOAT32    ? (format){32, 23, 127}
           : dtype == WSYNC_FLOAT16  ? (format){16, 10, 15}
           : dtype == WSYNC_BFLOAT16 ? (format){16, 7, 127}
                                     : (format){dtype == WSYNC_INT32 ? 32 : 64, 0, 0};
}

static uint64_t sign_bit(format kind) {
    return UINT64_C(1) << (kind.bits - 1);
}

static uint64_t infinity_bits(format kind) {
    return (uint64_t)(2 * kind.bias + 1) << kind.fraction_bits;
}

static double value_of(format kind, uint64_t bits) {
    uint64_t magnitude = bits & (sign_bit(kind) - 1);
    uint64_t one = UINT64_C(1) << kind.fraction_bits;
    int exponent = (int)(magnitude / one);
    double value = ldexp((double)(magnitude % one + (exponent > 0 ? one : 0)),
                         LARGER(exponent, 1) - kind.bias - kind.fraction_bits);
    if (magnitude >= infinity_bits(kind)) {
        value = magnitude == infinity_bits(kind) ? INFINITY : NAN;
    }
    return bits & sign_bit(kind) ? -value : value;
}

static uint64_t bits_of(format kind, double value) {
    if (isnan(value)) {
        return sign_bit(kind) - 1;
    }
    uint64_t magnitude = infinity_bits(kind);
    if (!isinf(value)) {
        int exponent = value == 0 ? 1 - kind.bias : LARGER(ilogb(value), 1 - kind.bias);
        uint64_t steps = (uint64_t)nearbyint(ldexp(fabs(value), kind.fraction_bits - exponent));
        uint64_t below = (uint64_t)(exponent + kind.bias - 1) << kind.fraction_bits;
        magnitude = SMALLER(below + steps, magnitude);
    }
    return (signbit(value) ? sign_bit(kind) : 0) | magnitude;
}

uint64_t oracle_hash(uint64_t seed, uint64_t index) {
    uint64_t mixed = seed * UINT64_C(0x9e3779b97f4a7c15) + index + 1;
    for (int i = 0; i < 3; i++) {
        mixed = (mixed ^ mixed >> 29) * UINT64_C(0xd1342543de82ef95);
    }
    return mixed ^ mixed >> 32;
}

static uint64_t input_bits(const oracle *self, int rank, uint64_t index) {
    format kind = format_of(self->dtype);
    uint64_t random = oracle_hash(self->seed, (uint64_t)rank * PERIOD + index);
    if (self->values == ORACLE_WHOLE) {
        int64_t number = (int64_t)(random % 31) - 15;
        return kind.fraction_bits ? bits_of(kind, (double)number) : (uint64_t)number;
    }
    if (kind.fraction_bits == 0) {
        return random;
    }
    if (self->values == ORACLE_ORDINARY) {
        return bits_of(kind, ldexp((int32_t)random, (int)(random >> 60) - 38));
    }
    uint64_t infinity = infinity_bits(kind);
    uint64_t subnormal = random % (UINT64_C(1) << kind.fraction_bits);
    const uint64_t choices[] = {0, subnormal, infinity - 1, infinity, infinity + subnormal, random};
    /* Often all ranks have the same kind of number, since only then do small ones show. */
    uint64_t pick = index % 2 ? index / 2 : random >> 40;
    return choices[pick % COUNT_OF(choices)] ^ (random >> 63 ? sign_bit(kind) : 0);
}

static uint64_t fold_integers(const oracle *self, format kind, uint64_t index) {
    uint64_t total = input_bits(self, 0, index);
    for (int rank = 1; rank < self->ranks; rank++) {
        uint64_t next = input_bits(self, rank, index);
        bool less =
            kind.bits == 32 ? (int32_t)next < (int32_t)total : (int64_t)next < (int64_t)total;
        total = self->reduction == WSYNC_SUM             ? total + next
                : less == (self->reduction == WSYNC_MIN) ? next
                                                         : total;
    }
    return total;
}

static uint64_t fold_floats(const oracle *self, format kind, uint64_t index) {
    float total = (float)value_of(kind, input_bits(self, 0, index));
    for (int rank = 1; rank < self->ranks; rank++) {
        float next = (float)value_of(kind, input_bits(self, rank, index));
        if (self->reduction == WSYNC_SUM) {
            total += next;
        } else if (isnan(next) || (self->reduction == WSYNC_MIN ? next < total : next > total)) {
            total = next;
        }
    }
    return bits_of(kind, total);
}

void oracle_fill_input(const oracle *self, int rank, char *data, uint64_t count) {
    size_t size = (size_t)format_of(self->dtype).bits / 8;
    for (uint64_t i = 0; i < SMALLER(count, PERIOD); i++) {
        uint64_t bits = input_bits(self, rank, i);
        memcpy(data + i * size, &bits, size);
    }
    for (uint64_t i = PERIOD; i < count; i += PERIOD) {
        memcpy(data + i * size, data, SMALLER(count - i, PERIOD) * size);
    }
}

uint64_t oracle_first_wrong(const oracle *self, const char *data, uint64_t count) {
    format kind = format_of(self->dtype);
    size_t size = (size_t)kind.bits / 8;
    for (uint64_t i = 0; i < SMALLER(count, PERIOD); i++) {
        uint64_t bits =
            kind.fraction_bits ? fold_floats(self, kind, i) : fold_integers(self, kind, i);
        if (memcmp(data + i * size, &bits, size) != 0) {
            return i;
        }
    }
    for (uint64_t first = PERIOD; first < count; first += PERIOD) {
        if (memcmp(data + first * size, data, SMALLER(count - first, PERIOD) * size) != 0) {
            uint64_t i = 0;
            while (data[first * size + i] == data[i]) {
                i++;
            }
            return first + i / size;
        }
    }
    return count;
}

#include "tests/kernels/reference.h"

#include <math.h>
#include <string.h>

typedef struct float_format {
    int exponent_bits;
    int fraction_bits;
} float_format;

static const float_format formats[] = {
    [COPY_FLOAT32] = {8, 23}, [COPY_BFLOAT16] = {8, 7}, [COPY_FLOAT16] = {5, 10}};

unsigned reference_size(copy_type type) {
    static const unsigned sizes[] = {1, 2, 4, 8, 4, 2, 2};
    return sizes[type];
}

static uint64_t sign_bit(float_format format) {
    return UINT64_C(1) << (format.exponent_bits + format.fraction_bits);
}

static int bias(float_format format) {
    return (1 << (format.exponent_bits - 1)) - 1;
}

static double decode_magnitude(uint64_t bits, float_format format) {
    int exponent = (int)(bits % sign_bit(format) >> format.fraction_bits);
    double fraction = ldexp((double)(bits % (1U << format.fraction_bits)), -format.fraction_bits);
    if (exponent == 2 * bias(format) + 1) {
        return fraction == 0 ? INFINITY : NAN;
    }
    return exponent ? ldexp(1 + fraction, exponent - bias(format))
                    : ldexp(fraction, 1 - bias(format));
}

/* Counts units in the last place, which nearbyint rounds to even. */
static uint64_t encode_magnitude(double value, float_format format) {
    if (value >= ldexp(1, bias(format) + 1)) {
        return sign_bit(format) - (1U << format.fraction_bits);
    }
    int lowest = 1 - bias(format);
    int exponent = value < ldexp(1, lowest) ? lowest : ilogb(value);
    uint64_t units = (uint64_t)nearbyint(ldexp(value, format.fraction_bits - exponent));
    return ((uint64_t)(exponent - lowest) << format.fraction_bits) + units;
}

uint64_t reference_cast(uint64_t bits, copy_type from, copy_type to) {
    if (from == to) {
        return bits;
    }
    double value = decode_magnitude(bits, formats[from]);
    if (isnan(value)) {
        return from == COPY_BFLOAT16 && to == COPY_FLOAT32 ? bits << 16 : sign_bit(formats[to]) - 1;
    }
    uint64_t sign = bits & sign_bit(formats[from]) ? sign_bit(formats[to]) : 0;
    return sign | encode_magnitude(value, formats[to]);
}

uint64_t reference_digest(const void *bytes, size_t size, uint64_t offset) {
    uint64_t sum = 0;
    for (size_t i = 0; i < size; i++, offset++) {
        uint64_t key = (offset / 4 + 1) * UINT64_C(0x9E3779B97F4A7C15);
        uint64_t weight = ((key ^ key >> 32) & UINT32_MAX) | 1;
        sum += ((const uint8_t *)bytes)[i] * weight << (offset % 4 * 8);
    }
    return sum;
}

void reference_copy(const copy_box *box, const uint8_t *source, uint8_t *target,
                    uint64_t *digests) {
    int64_t source_size = reference_size(box->source_type);
    int64_t target_size = reference_size(box->target_type);
    int64_t count = 1;
    for (int dim = 0; dim < box->ndim; dim++) {
        count *= box->shape[dim];
    }
    for (int64_t element = 0; element < count; element++) {
        uint64_t from = box->source;
        uint64_t to = box->target;
        uint64_t position = box->position;
        int64_t rest = element;
        for (int dim = 0; dim < box->ndim; rest /= box->shape[dim++]) {
            int64_t index = rest % box->shape[dim];
            from += index * box->source_strides[dim] * source_size;
            to += index * box->target_strides[dim] * target_size;
            position += index * box->position_strides[dim];
        }
        uint64_t bits = 0;
        memcpy(&bits, source + from, source_size);
        uint64_t cast = reference_cast(bits, box->source_type, box->target_type);
        if (box->store) {
            memcpy(target + to, &cast, target_size);
        }
        if (box->source_digest != COPY_NO_DIGEST) {
            digests[box->source_digest] +=
                reference_digest(&bits, source_size, position * source_size);
        }
        if (box->target_digest != COPY_NO_DIGEST) {
            digests[box->target_digest] +=
                reference_digest(&cast, target_size, position * target_size);
        }
    }
}

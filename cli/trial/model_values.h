/* The contents of a synthetic model: written and compared by one rule, on the host and on a GPU. */
#ifndef CLI_TRIAL_MODEL_VALUES_H
#define CLI_TRIAL_MODEL_VALUES_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define MODEL_ANYWHERE __host__ __device__ static inline
extern "C" {
#else
#define MODEL_ANYWHERE static inline
#endif

typedef enum model_form {
    MODEL_PLAIN,
    MODEL_FP8,   /* a matrix's values, quantised */
    MODEL_SCALES /* that matrix's scales */
} model_form;

/* One tensor, of fewer than 2^31 elements. */
typedef struct model_values {
    void *data;
    uint32_t rows;
    uint32_t columns;
    uint32_t seed;    /* plus the first element's position in the whole tensor */
    uint32_t row_gap; /* the whole tensor's columns that it lacks */
    bool wide;        /* float32, not bfloat16; in the other forms, before quantising */
    bool transposed;
    model_form form;
    const float *scales; /* of MODEL_FP8 */
} model_values;

#define MODEL_ALL_EQUAL UINT32_MAX

typedef struct model_pass {
    const model_values *tensors;
    uint32_t count;
    bool write;               /* else compare */
    uint32_t first_different; /* starts as MODEL_ALL_EQUAL, and is lowered to a tensor's index */
} model_pass;

MODEL_ANYWHERE uint32_t model_mix(uint32_t bits) {
    bits *= 0x9e3779b1U;
    bits ^= bits >> 15;
    bits *= 0x85ebca77U;
    return bits ^ (bits >> 13);
}

MODEL_ANYWHERE uint32_t model_blocks(uint32_t extent) {
    return (extent + 127) / 128;
}

MODEL_ANYWHERE uint32_t model_count(model_values tensor) {
    return tensor.form == MODEL_SCALES ? model_blocks(tensor.rows) * model_blocks(tensor.columns)
                                       : tensor.rows * tensor.columns;
}

/* As a float32. Without the exponent's top bit every value is finite, so rounding needs no special
 * case. */
MODEL_ANYWHERE uint32_t model_bits(model_values tensor, uint32_t position) {
    position += tensor.row_gap ? position / tensor.columns * tensor.row_gap : 0;
    uint32_t bits = model_mix(tensor.seed + position) & 0xbfffffffU;
    return tensor.wide ? bits : (bits + 0x7fffU + (bits >> 16 & 1)) & 0xffff0000U;
}

MODEL_ANYWHERE float model_magnitude(model_values tensor, uint32_t position) {
    /* Tiny values become zero in FP8 under any scale, and multiplying them is slow, so they are
     * zero here. */
    uint32_t bits = model_bits(tensor, position) & 0x7fffffffU;
    bits = bits < 0x10000000U ? 0 : bits;
    float magnitude;
    memcpy(&magnitude, &bits, sizeof bits);
    return magnitude;
}

/* The scale that one row of a block would have alone. The block's is the largest of them. */
MODEL_ANYWHERE float model_row_scale(model_values tensor, uint32_t index, uint32_t row) {
    row += index / model_blocks(tensor.columns) * 128;
    uint32_t left = index % model_blocks(tensor.columns) * 128;
    uint32_t end = row >= tensor.rows ? 0 : left + 128;
    float largest = 1e-10F;
    for (uint32_t column = left; column < end && column < tensor.columns; column++) {
        float magnitude = model_magnitude(tensor, row * tensor.columns + column);
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest / 448;
}

MODEL_ANYWHERE float model_scale(model_values tensor, uint32_t index) {
    float scale = 0;
    for (uint32_t row = 0; row < 128; row++) {
        scale = fmaxf(scale, model_row_scale(tensor, index, row));
    }
    return scale;
}

/* The expected FP8 code. It uses the scale that the tensor holds, which is checked separately. */
MODEL_ANYWHERE uint32_t model_fp8(model_values tensor, uint32_t index) {
    float scale = tensor.scales[index / tensor.columns / 128 * model_blocks(tensor.columns) +
                                index % tensor.columns / 128];
    float steps = model_magnitude(tensor, index) * (1 / scale) * 512;
    uint32_t code = model_bits(tensor, index) >> 31 << 7;
    for (int exponent = 1; exponent < 15 && steps >= 16; exponent++) {
        steps /= 2;
        code += 8;
    }
    return code + (uint32_t)rintf(fminf(steps, 16));
}

/* Only consumers hold FP8 values and scales, so writing fills in a value that no version has. */
MODEL_ANYWHERE bool model_visit_quantized(model_values tensor, uint32_t index, bool write) {
    uint8_t *codes = (uint8_t *)tensor.data;
    float *scales = (float *)tensor.data;
    if (!write) {
        return tensor.form == MODEL_FP8 ? codes[index] != model_fp8(tensor, index)
                                        : scales[index] != model_scale(tensor, index);
    }
    if (tensor.form == MODEL_FP8) {
        codes[index] = 0xff;
    } else {
        scales[index] = -1;
    }
    return false;
}

/* Writes or compares the element that is stored at `index`. True if it differs. */
MODEL_ANYWHERE bool model_visit(model_values tensor, uint32_t index, bool write) {
    if (tensor.form != MODEL_PLAIN) {
        return model_visit_quantized(tensor, index, write);
    }
    uint32_t position = index;
    if (tensor.transposed) {
        position = index % tensor.rows * tensor.columns + index / tensor.rows;
    }
    uint32_t bits = model_bits(tensor, position);
    uint16_t rounded = (uint16_t)(bits >> 16);
    uint32_t *wide = (uint32_t *)tensor.data;
    uint16_t *narrow = (uint16_t *)tensor.data;
    if (!write) {
        return tensor.wide ? wide[index] != bits : narrow[index] != rounded;
    }
    if (tensor.wide) {
        wide[index] = bits;
    } else {
        narrow[index] = rounded;
    }
    return false;
}

/* Both are complete on return. The second gives CUDA's reason for a failure, or NULL. */
void model_pass_on_host(model_pass *pass);
const char *model_pass_on_gpu(model_pass *pass, int ordinal);

/* What all processes together have allocated on the card; 0 if that cannot be learnt. */
uint64_t model_gpu_memory_in_use(int ordinal);

#ifdef __CUDACC__
}
#endif
#endif

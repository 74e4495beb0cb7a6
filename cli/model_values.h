/* The contents of a stand-in model: written and compared by one rule, on the host and on a GPU. */
#ifndef CLI_MODEL_VALUES_H
#define CLI_MODEL_VALUES_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define MODEL_ANYWHERE __host__ __device__ static inline
extern "C" {
#else
#define MODEL_ANYWHERE static inline
#endif

/* One tensor, of fewer than 2^31 elements. */
typedef struct model_values {
    void *data;
    uint32_t rows;
    uint32_t columns;
    uint32_t seed;
    bool wide; /* float32, not bfloat16 */
    bool transposed;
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

/* Writes or compares the element that is stored at `index`. True if it differs. */
MODEL_ANYWHERE bool model_visit(model_values tensor, uint32_t index, bool write) {
    uint32_t position = index;
    if (tensor.transposed) {
        position = index % tensor.rows * tensor.columns + index / tensor.rows;
    }
    /* Without the exponent's top bit every value is finite, so rounding needs no special case. */
    uint32_t bits = model_mix(tensor.seed + position) & 0xbfffffffU;
    uint16_t rounded = (uint16_t)((bits + 0x7fffU + (bits >> 16 & 1)) >> 16);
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

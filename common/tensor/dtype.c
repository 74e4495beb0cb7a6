#include "common/tensor/dtype.h"

static const struct {
    const char *name;
    const char *safetensors_name;
    unsigned bits;
} dtypes[DTYPE_LAST + 1] = {
    [WSYNC_BOOL] = {"bool", "BOOL", 8},
    [WSYNC_UINT8] = {"uint8", "U8", 8},
    [WSYNC_INT8] = {"int8", "I8", 8},
    [WSYNC_UINT16] = {"uint16", "U16", 16},
    [WSYNC_INT16] = {"int16", "I16", 16},
    [WSYNC_UINT32] = {"uint32", "U32", 32},
    [WSYNC_INT32] = {"int32", "I32", 32},
    [WSYNC_UINT64] = {"uint64", "U64", 64},
    [WSYNC_INT64] = {"int64", "I64", 64},
    [WSYNC_FLOAT16] = {"float16", "F16", 16},
    [WSYNC_BFLOAT16] = {"bfloat16", "BF16", 16},
    [WSYNC_FLOAT32] = {"float32", "F32", 32},
    [WSYNC_FLOAT64] = {"float64", "F64", 64},
    [WSYNC_COMPLEX64] = {"complex64", "C64", 64},
    [WSYNC_FLOAT8_E4M3FN] = {"float8_e4m3fn", "F8_E4M3", 8},
    [WSYNC_FLOAT8_E5M2] = {"float8_e5m2", "F8_E5M2", 8},
    [WSYNC_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", "F8_E8M0", 8},
    [WSYNC_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", "F8_E4M3FNUZ", 8},
    [WSYNC_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", "F8_E5M2FNUZ", 8},
    [WSYNC_FLOAT6_E2M3FN] = {"float6_e2m3fn", "F6_E2M3", 6},
    [WSYNC_FLOAT6_E3M2FN] = {"float6_e3m2fn", "F6_E3M2", 6},
    [WSYNC_FLOAT4_E2M1FN] = {"float4_e2m1fn", "F4", 4},
};

/* Row 0 is empty, and stands for every value that is no dtype. */
static unsigned row_of(wsync_dtype dtype) {
    return (unsigned)dtype <= DTYPE_LAST ? (unsigned)dtype : 0;
}

const char *wsync_dtype_name(wsync_dtype dtype) {
    return dtypes[row_of(dtype)].name;
}

unsigned wsync_dtype_bits(wsync_dtype dtype) {
    return dtypes[row_of(dtype)].bits;
}

const char *dtype_safetensors_name(wsync_dtype dtype) {
    return dtypes[row_of(dtype)].safetensors_name;
}

static wsync_dtype find(span name, const char *(*name_of)(wsync_dtype)) {
    for (wsync_dtype dtype = WSYNC_BOOL; dtype <= DTYPE_LAST; dtype++) {
        if (span_equals(name, span_of_text(name_of(dtype)))) {
            return dtype;
        }
    }
    return 0;
}

wsync_dtype dtype_from_name(span name) {
    return find(name, wsync_dtype_name);
}

wsync_dtype dtype_from_safetensors_name(span name) {
    return find(name, dtype_safetensors_name);
}

bool dtype_is_castable(wsync_dtype dtype) {
    return dtype == WSYNC_FLOAT32 || dtype == WSYNC_BFLOAT16 || dtype == WSYNC_FLOAT16;
}

bool dtype_tensor_bytes(wsync_dtype dtype, int ndim, const int64_t *shape, uint64_t *bytes) {
    int64_t bits = wsync_dtype_bits(dtype);
    bool empty = false;
    for (int i = 0; i < ndim; i++) {
        empty = empty || shape[i] == 0;
        if (shape[i] < 0 || __builtin_mul_overflow(bits, LARGER(shape[i], 1), &bits)) {
            return false;
        }
    }
    *bytes = empty ? 0 : (uint64_t)bits / 8;
    return empty || bits % 8 == 0;
}

#include "python/extension/tensors/dlpack_dtype.h"

enum {
    CODE_COUNT = kDLFloat4_e2m1fn + 1,
    WIDTH_COUNT = 4
};

/* By DLPack's type code, and then by width: 1, 2, 4 or 8 bytes. */
static const uint8_t dtypes[CODE_COUNT][WIDTH_COUNT] = {
    [kDLInt] = {WSYNC_INT8, WSYNC_INT16, WSYNC_INT32, WSYNC_INT64},
    [kDLUInt] = {WSYNC_UINT8, WSYNC_UINT16, WSYNC_UINT32, WSYNC_UINT64},
    [kDLFloat] = {0, WSYNC_FLOAT16, WSYNC_FLOAT32, WSYNC_FLOAT64},
    [kDLBfloat] = {0, WSYNC_BFLOAT16},
    [kDLComplex] = {0, 0, 0, WSYNC_COMPLEX64},
    [kDLBool] = {WSYNC_BOOL},
    [kDLFloat8_e4m3fn] = {WSYNC_FLOAT8_E4M3FN},
    [kDLFloat8_e4m3fnuz] = {WSYNC_FLOAT8_E4M3FNUZ},
    [kDLFloat8_e5m2] = {WSYNC_FLOAT8_E5M2},
    [kDLFloat8_e5m2fnuz] = {WSYNC_FLOAT8_E5M2FNUZ},
    [kDLFloat8_e8m0fnu] = {WSYNC_FLOAT8_E8M0FNU},
};

wsync_dtype dlpack_dtype_to_library(DLDataType dtype) {
    if (dtype.lanes != 1 || dtype.code >= CODE_COUNT) {
        bool pair = dtype.code == kDLFloat4_e2m1fn && dtype.bits == 4 && dtype.lanes == 2;
        return pair ? WSYNC_FLOAT4_E2M1FN : 0;
    }
    for (unsigned width = 0; width < WIDTH_COUNT; width++) {
        if (dtype.bits == 8U << width) {
            return dtypes[dtype.code][width];
        }
    }
    return 0;
}

bool dlpack_dtype_from_library(wsync_dtype dtype, DLDataType *result) {
    for (unsigned code = 0; dtype && code < CODE_COUNT; code++) {
        for (unsigned width = 0; width < WIDTH_COUNT; width++) {
            if (dtypes[code][width] == dtype) {
                *result = (DLDataType){(uint8_t)code, (uint8_t)(8U << width), 1};
                return true;
            }
        }
    }
    return false;
}

#include "python/extension/dlpack.h"

enum {
    CODE_COUNT = 18,
    WIDTH_COUNT = 4,
    CODE_FLOAT4 = 17
};

/* By DLPack's type code, and then by width: 1, 2, 4 or 8 bytes. */
static const uint8_t dtypes[CODE_COUNT][WIDTH_COUNT] = {
    [0] = {WSYNC_INT8, WSYNC_INT16, WSYNC_INT32, WSYNC_INT64},
    [1] = {WSYNC_UINT8, WSYNC_UINT16, WSYNC_UINT32, WSYNC_UINT64},
    [2] = {0, WSYNC_FLOAT16, WSYNC_FLOAT32, WSYNC_FLOAT64},
    [4] = {0, WSYNC_BFLOAT16},
    [5] = {0, 0, 0, WSYNC_COMPLEX64},
    [6] = {WSYNC_BOOL},
    [10] = {WSYNC_FLOAT8_E4M3FN},
    [11] = {WSYNC_FLOAT8_E4M3FNUZ},
    [12] = {WSYNC_FLOAT8_E5M2},
    [13] = {WSYNC_FLOAT8_E5M2FNUZ},
    [14] = {WSYNC_FLOAT8_E8M0FNU},
};

wsync_dtype dlpack_dtype_to_library(dlpack_dtype dtype) {
    if (dtype.lanes != 1 || dtype.code >= CODE_COUNT) {
        bool pair = dtype.code == CODE_FLOAT4 && dtype.bits == 4 && dtype.lanes == 2;
        return pair ? WSYNC_FLOAT4_E2M1FN : 0;
    }
    for (unsigned width = 0; width < WIDTH_COUNT; width++) {
        if (dtype.bits == 8U << width) {
            return dtypes[dtype.code][width];
        }
    }
    return 0;
}

bool dlpack_dtype_from_library(wsync_dtype dtype, dlpack_dtype *result) {
    for (unsigned code = 0; dtype && code < CODE_COUNT; code++) {
        for (unsigned width = 0; width < WIDTH_COUNT; width++) {
            if (dtypes[code][width] == dtype) {
                *result = (dlpack_dtype){(uint8_t)code, (uint8_t)(8U << width), 1};
                return true;
            }
        }
    }
    return false;
}

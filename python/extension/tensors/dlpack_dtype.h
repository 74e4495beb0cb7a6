/* Conversions between DLPack's dtypes and the library's. */
#ifndef PYTHON_EXTENSION_TENSORS_DLPACK_DTYPE_H
#define PYTHON_EXTENSION_TENSORS_DLPACK_DTYPE_H

#include <dlpack/dlpack.h>

#include <weightsync/types.h>

/* 0 if the library has no such dtype. A pair of 4-bit floats in a byte is WSYNC_FLOAT4_E2M1FN. */
wsync_dtype dlpack_dtype_to_library(DLDataType dtype);
/* False for a dtype that is smaller than a byte, or none. */
bool dlpack_dtype_from_library(wsync_dtype dtype, DLDataType *result);

#endif

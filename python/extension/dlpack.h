/* The memory layouts of DLPack 1.x, as far as they are used here. */
#ifndef PYTHON_EXTENSION_DLPACK_H
#define PYTHON_EXTENSION_DLPACK_H

#include <weightsync/types.h>

enum {
    DLPACK_MAJOR = 1,
    DLPACK_CPU = 1,
    DLPACK_CUDA = 2,
    DLPACK_PINNED = 3,
    DLPACK_READ_ONLY = 1,
    DLPACK_COPIED = 2
};

typedef struct dlpack_dtype {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
} dlpack_dtype;

typedef struct dlpack_tensor {
    void *data;
    int32_t device_type;
    int32_t device_index;
    int32_t ndim;
    dlpack_dtype dtype;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL for row-major */
    uint64_t byte_offset;
} dlpack_tensor;

/* In a capsule named "dltensor". */
typedef struct dlpack_managed {
    dlpack_tensor tensor;
    void *context;
    void (*deleter)(struct dlpack_managed *self);
} dlpack_managed;

/* In a capsule named "dltensor_versioned". */
typedef struct dlpack_versioned {
    uint32_t major;
    uint32_t minor;
    void *context;
    void (*deleter)(struct dlpack_versioned *self);
    uint64_t flags;
    dlpack_tensor tensor;
} dlpack_versioned;

/* The start of the table in a capsule named "dlpack_exchange_api". */
typedef struct dlpack_exchange {
    uint32_t major;
    uint32_t minor;
    void *unused[4];
    /* Optional. Gives 0, and pointers that are valid until Python next runs. */
    int (*describe)(void *object, dlpack_tensor *tensor);
    int (*current_stream)(int32_t device_type, int32_t device_index, void **stream);
} dlpack_exchange;

/* 0 if the library has no such dtype. A pair of 4-bit floats in a byte is WSYNC_FLOAT4_E2M1FN. */
wsync_dtype dlpack_dtype_to_library(dlpack_dtype dtype);
/* False for a dtype that is smaller than a byte, or none. */
bool dlpack_dtype_from_library(wsync_dtype dtype, dlpack_dtype *result);

#endif

/* What every part of weightsync shares: statuses, errors, logging, dtypes and views.
 *
 * A struct that crosses the library's boundary begins with `struct_size`, so that a later release
 * can add fields at its end. Start from its WSYNC_*_INIT; a field left zero means the default. */
#ifndef WEIGHTSYNC_TYPES_H
#define WEIGHTSYNC_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define WSYNC_API __attribute__((visibility("default")))
#define WSYNC_MUST_USE __attribute__((warn_unused_result))

/* The release of the library that is loaded, such as "0.2.0". */
WSYNC_API const char *wsync_version(void);

typedef enum wsync_status {
    WSYNC_OK = 0,
    WSYNC_ERR_INVALID = 1,        /* a bad argument, or a call out of order */
    WSYNC_ERR_SETTINGS = 2,       /* an unknown key, a bad value or an unreadable settings file */
    WSYNC_ERR_TIMEOUT = 3,        /* a deadline passed */
    WSYNC_ERR_CANCELLED = 4,      /* a cancel call or an observer stopped the wait */
    WSYNC_ERR_MISMATCH = 5,       /* the two sides disagree on a name, shape, dtype or version */
    WSYNC_ERR_PEER = 6,           /* a peer failed, left or died */
    WSYNC_ERR_ABORTED = 7,        /* the update was aborted or withdrawn */
    WSYNC_ERR_PROTOCOL = 8,       /* a peer sent something that the protocol does not allow */
    WSYNC_ERR_CORRUPT = 9,        /* a damaged file, or bytes that differ from those sent */
    WSYNC_ERR_RESOURCE = 10,      /* the operating system refused */
    WSYNC_ERR_DEVICE = 11,        /* CUDA or NCCL refused */
    WSYNC_ERR_TRANSPORT = 12,     /* no permitted transport works between the two sides */
    WSYNC_ERR_IN_USE = 13,        /* the endpoint already has a live owner */
    WSYNC_ERR_OUT_OF_MEMORY = 14, /* host or device memory ran out */
    WSYNC_ERR_AUTH = 15,          /* the peer's key was refused */
    WSYNC_ERR_UNSUPPORTED = 16,   /* valid, but beyond what this build can do */
    WSYNC_ERR_SUPERSEDED = 17,    /* a snapshot gave way to a newer version */
    WSYNC_ERR_PENDING = 18        /* the wait for a delivery ended before the delivery did */
} wsync_status;

/* A short lower-case name, such as "timeout". */
WSYNC_API const char *wsync_status_name(wsync_status status);

/* Owned by the caller, optional in every call, and written only on failure. The message is one
 * line of UTF-8, with control characters escaped. */
typedef struct wsync_error {
    size_t struct_size;
    wsync_status status;
    char message[1024];
} wsync_error;
#define WSYNC_ERROR_INIT                                                                           \
    { sizeof(wsync_error), WSYNC_OK, "" }

typedef enum wsync_log_level {
    WSYNC_LOG_DEBUG = 0,
    WSYNC_LOG_INFO = 1,
    WSYNC_LOG_WARNING = 2,
    WSYNC_LOG_ERROR = 3
} wsync_log_level;

/* Called from any thread, the library's own too, possibly with the library's locks held: it must
 * return promptly and must not call the library. `message` is valid until it returns. */
typedef void (*wsync_log_sink)(void *context, wsync_log_level level, const char *message);

/* Sends messages of `level` and above to `sink`, for the whole process. With no sink, which is how
 * it starts, the library is silent. When this returns, the old sink is no longer running. */
WSYNC_API void wsync_set_log_sink(wsync_log_sink sink, void *context, wsync_log_level level);

/* Every dtype of the safetensors format. */
typedef enum wsync_dtype {
    WSYNC_BOOL = 1,
    WSYNC_UINT8 = 2,
    WSYNC_INT8 = 3,
    WSYNC_UINT16 = 4,
    WSYNC_INT16 = 5,
    WSYNC_UINT32 = 6,
    WSYNC_INT32 = 7,
    WSYNC_UINT64 = 8,
    WSYNC_INT64 = 9,
    WSYNC_FLOAT16 = 10,
    WSYNC_BFLOAT16 = 11,
    WSYNC_FLOAT32 = 12,
    WSYNC_FLOAT64 = 13,
    WSYNC_COMPLEX64 = 14,
    WSYNC_FLOAT8_E4M3FN = 15,
    WSYNC_FLOAT8_E5M2 = 16,
    WSYNC_FLOAT8_E8M0FNU = 17,
    WSYNC_FLOAT8_E4M3FNUZ = 18,
    WSYNC_FLOAT8_E5M2FNUZ = 19,
    /* Smaller than a byte. Shapes count elements; a tensor must be row-major and fill its bytes. */
    WSYNC_FLOAT6_E2M3FN = 20,
    WSYNC_FLOAT6_E3M2FN = 21,
    WSYNC_FLOAT4_E2M1FN = 22
} wsync_dtype;

/* Such as "bfloat16"; NULL for a value that is no dtype. */
WSYNC_API const char *wsync_dtype_name(wsync_dtype dtype);
/* The width of one element; 0 for a value that is no dtype. */
WSYNC_API unsigned wsync_dtype_bits(wsync_dtype dtype);

/* Where memory lives: WSYNC_CPU, or WSYNC_CUDA(n) with n as this process numbers its GPUs. */
typedef int32_t wsync_device;
#define WSYNC_CPU ((wsync_device)0)
#define WSYNC_CUDA(ordinal) ((wsync_device)((ordinal) + 1))
#define WSYNC_CUDA_ORDINAL(device) ((int)(device)-1)

/* A cudaStream_t. NULL is the default stream, and the right value where no GPU is involved. */
typedef void *wsync_stream;

#define WSYNC_MAX_DIMS 16
#define WSYNC_MAX_NAME_BYTES 4096
#define WSYNC_MAX_TENSORS (1 << 21)

/* A tensor, or a part of one, in memory that the caller owns. The library copies the description
 * (name, shape, strides) before a call returns. In an array, all views have one `struct_size`. */
typedef struct wsync_view {
    size_t struct_size;
    const char *name; /* UTF-8 */
    void *data;       /* the first element; may be NULL only if there are no elements */
    wsync_dtype dtype;
    wsync_device device;
    int32_t ndim;                /* 0 for a scalar */
    const int64_t *shape;        /* ndim sizes */
    const int64_t *strides;      /* in elements, of any sign; NULL for row-major */
    const int64_t *global_shape; /* the whole tensor's shape; NULL if the view is all of it */
    const int64_t *offset;       /* where the view starts in the whole tensor; NULL for zeros */
} wsync_view;
#define WSYNC_VIEW_INIT                                                                            \
    { sizeof(wsync_view), NULL, NULL, WSYNC_UINT8, WSYNC_CPU, 0, NULL, NULL, NULL, NULL }

/* What a long call tells its observer. */
typedef struct wsync_progress {
    size_t struct_size;
    bool transferring;    /* false while waiting for a peer to appear or accept */
    uint64_t bytes_done;  /* of the current update */
    uint64_t bytes_total; /* 0 if not known in advance */
} wsync_progress;

/* Called on the caller's thread about every 50 ms during a long call, with no lock held. Returning
 * false stops that call with WSYNC_ERR_CANCELLED. It must not use the handle that is waiting. */
typedef bool (*wsync_observer)(void *context, const wsync_progress *progress);

#ifdef __cplusplus
}
#endif
#endif

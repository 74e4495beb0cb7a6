/* The part of UCX's binary interface that is used, so that building needs none of its files. UCX
 * reads a member only if the struct's mask names it, so each struct ends after the last one used.
 * tests/common/transport/test_ucx_abi.c compares all this with UCX's own headers. */
#ifndef COMMON_TRANSPORT_RDMA_UCX_ABI_H
#define COMMON_TRANSPORT_RDMA_UCX_ABI_H

#include <stddef.h>
#include <stdint.h>

/* Negative for a failure. A call that gives a request gives NULL if it is already complete, and a
 * failure in place of the pointer. */
typedef int8_t ucx_result;

enum {
    UCX_DONE = 0,
    UCX_IN_PROGRESS = 1,
    UCX_LOWEST_RESULT = -100,

    UCX_MEMORY_CUDA = 1,

    UCX_LOG_WARNING = 2, /* errors are lower */
    UCX_LOG_HANDLED = 0,
    UCX_LOG_PASS_ON = 1
};

enum {
    UCX_CONTEXT_HAS_FEATURES = 1 << 0,
    UCX_FEATURE_RMA = 1 << 1
};
typedef struct ucx_context_options {
    uint64_t mask;
    uint64_t features;
} ucx_context_options;

enum {
    UCX_CONTEXT_TELL_MEMORY_TYPES = 1 << 2
};
typedef struct ucx_context_facts {
    uint64_t mask;
    uint64_t unused[2];
    uint64_t memory_types; /* a bit for each */
} ucx_context_facts;

enum {
    UCX_WORKER_HAS_THREADING = 1 << 0,
    UCX_ONE_THREAD_AT_A_TIME = 1
};
typedef struct ucx_worker_options {
    uint64_t mask;
    int threading;
} ucx_worker_options;

enum {
    UCX_MEMORY_HAS_RANGE = 1 << 0 | 1 << 1,
    UCX_MEMORY_HAS_ACCESS = 1 << 3,
    UCX_ACCESS_LOCAL = 1 << 0 | 1 << 1,
    UCX_ACCESS_REMOTE_READ = 1 << 8
};
typedef struct ucx_memory_options {
    uint64_t mask;
    void *data;
    size_t size;
    unsigned flags;
    unsigned access;
} ucx_memory_options;

enum {
    UCX_MEMORY_TELL_TYPE = 1 << 2
};
typedef struct ucx_memory_facts {
    uint64_t mask;
    uint64_t unused[2];
    int type;
} ucx_memory_facts;

enum {
    UCX_ENDPOINT_HAS_ADDRESS = 1 << 0,
    UCX_ENDPOINT_HAS_ERROR_HANDLING = 1 << 1 | 1 << 2,
    UCX_REPORT_PEER_FAILURES = 1
};
typedef struct ucx_endpoint_options {
    uint64_t mask;
    const void *address;
    int error_mode;
    void (*on_error)(void *context, void *endpoint, ucx_result result);
    void *context;
} ucx_endpoint_options;

enum {
    UCX_REQUEST_HAS_FLAGS = 1 << 4,
    UCX_REQUEST_HAS_MEMORY = 1 << 8,
    UCX_CLOSE_BY_FORCE = 1 << 0
};
typedef struct ucx_request_options {
    uint32_t mask;
    uint32_t flags;
    uint64_t unused[7];
    void *memory;
} ucx_request_options;

typedef struct ucx_functions {
    void (*version)(unsigned *major, unsigned *minor, unsigned *patch);
    const char *(*result_text)(ucx_result result);

    ucx_result (*config_read)(const char *prefix, const char *file, void **config);
    ucx_result (*config_set)(void *config, const char *name, const char *value);
    void (*config_free)(void *config);
    ucx_result (*context_open)(unsigned major, unsigned minor, const ucx_context_options *options,
                               const void *config, void **context);
    ucx_result (*context_query)(void *context, ucx_context_facts *facts);
    void (*context_close)(void *context);

    ucx_result (*worker_open)(void *context, const ucx_worker_options *options, void **worker);
    ucx_result (*worker_address)(void *worker, void **address, size_t *size);
    void (*address_free)(void *worker, void *address);
    unsigned (*worker_progress)(void *worker);
    void (*worker_close)(void *worker);

    ucx_result (*memory_register)(void *context, const ucx_memory_options *options, void **memory);
    ucx_result (*memory_query)(void *memory, ucx_memory_facts *facts);
    ucx_result (*memory_unregister)(void *context, void *memory);
    ucx_result (*key_pack)(void *context, void *memory, void **packed, size_t *size);
    void (*packed_key_free)(void *packed);
    ucx_result (*key_unpack)(void *endpoint, const void *packed, void **key);
    void (*key_free)(void *key);

    ucx_result (*endpoint_open)(void *worker, const ucx_endpoint_options *options, void **endpoint);
    void *(*endpoint_close)(void *endpoint, const ucx_request_options *options);
    void *(*read)(void *endpoint, void *target, size_t size, uint64_t source, void *key,
                  const ucx_request_options *options);
    ucx_result (*request_result)(void *request);
    void (*request_free)(void *request);
} ucx_functions;

#endif

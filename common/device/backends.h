/* The operations that the host and GPUs each provide.
 *
 * Every operation may be called from any thread, leaves the thread's current GPU as it was, and
 * makes a context only on the device that it is given. The host finishes its work before it
 * returns; a GPU queues it on the stream. */
#ifndef COMMON_DEVICE_BACKENDS_H
#define COMMON_DEVICE_BACKENDS_H

#include "common/base/error.h"
#include "common/device/device_name.h"
#include "common/device/pages.h"
#include "kernels/delta.h"

/* Names one whole allocation to other processes of this user on this host. */
typedef struct device_handle {
    uint8_t bytes[64];
} device_handle;

/* A point in a stream. One that was never recorded has passed. */
typedef struct device_fence device_fence;

typedef struct device_ops {
    /* Memory that export_memory accepts, aligned to at least 256 bytes; its contents are undefined.
     * Nothing of it outlives the last process that maps it, and a forked child does not map it. */
    wsync_status (*allocate)(wsync_device device, uint64_t size, void **memory, wsync_error *error);
    void (*release)(wsync_device device, void *memory);

    wsync_status (*export_memory)(wsync_device device, void *base, device_handle *handle,
                                  wsync_error *error);
    /* Maps another process's allocation of at least `size` bytes, for use by `device`. */
    wsync_status (*import_memory)(wsync_device device, const device_handle *handle, uint64_t size,
                                  void **base, wsync_error *error);
    void (*close_import)(wsync_device device, void *base);

    /* Lets the device's kernels and copies reach whole pages of host memory; *mapped is their
     * address for kernels. Calls for the same range nest. */
    wsync_status (*pin)(wsync_device device, void *memory, uint64_t size, void **mapped,
                        wsync_error *error);
    void (*unpin)(wsync_device device, void *memory);

    /* Between any two of the device's and the host's memory. A copy that touches unpinned host
     * memory may block until the stream reaches it. */
    wsync_status (*copy)(wsync_device device, void *target, const void *source, uint64_t size,
                         wsync_stream stream, wsync_error *error);
    wsync_status (*zero)(wsync_device device, void *target, uint64_t size, wsync_stream stream,
                         wsync_error *error);
    /* `pool` is optional, and only the host uses it. */
    wsync_status (*launch)(wsync_device device, const copy_launch *launch, copy_pool *pool,
                           wsync_stream stream, wsync_error *error);

    wsync_status (*fence_create)(wsync_device device, device_fence **fence, wsync_error *error);
    void (*fence_destroy)(wsync_device device, device_fence *fence);
    wsync_status (*fence_record)(wsync_device device, device_fence *fence, wsync_stream stream,
                                 wsync_error *error);
    wsync_status (*fence_query)(wsync_device device, device_fence *fence, bool *passed,
                                wsync_error *error);
} device_ops;

/* What only GPUs have. */
typedef struct gpu_backend {
    device_ops ops;
    const page_ops *pages;
    /* The first three make no context. `count` fails, with the reason, unless there is at least
     * one. */
    wsync_status (*count)(int *count, wsync_error *error);
    wsync_status (*current)(wsync_device *device, wsync_error *error);
    /* `name` may be NULL. */
    wsync_status (*describe)(wsync_device device, gpu_uuid *uuid, char *name, size_t name_size,
                             wsync_error *error);
    /* The allocation around `pointer`. Fails, with the reason, if it cannot be exported. */
    wsync_status (*find_allocation)(wsync_device device, const void *pointer,
                                    device_allocation *allocation, wsync_error *error);
    /* Whether the allocation has not been freed. Quicker than finding it again. */
    bool (*is_live)(const device_allocation *allocation);
    /* `pin` for memory that this process cannot write to. Some platforms refuse. */
    wsync_status (*pin_read_only)(wsync_device device, void *memory, uint64_t size, void **mapped,
                                  wsync_error *error);
    /* Lets `device` reach the memory that this process has allocated on `owner`. */
    wsync_status (*enable_peer)(wsync_device device, wsync_device owner, wsync_error *error);
    /* Streams that do not synchronise with the default stream. */
    wsync_status (*stream_create)(wsync_device device, wsync_stream *stream, wsync_error *error);
    void (*stream_destroy)(wsync_device device, wsync_stream stream);
    /* Makes later work on `stream` wait for the fence as last recorded. */
    wsync_status (*stream_wait)(wsync_device device, wsync_stream stream, device_fence *fence,
                                wsync_error *error);
    /* Both queue their work. */
    wsync_status (*find_changes)(wsync_device device, const delta_search *search,
                                 wsync_stream stream, wsync_error *error);
    wsync_status (*apply_changes)(wsync_device device, const delta_application *delta,
                                  wsync_stream stream, wsync_error *error);
} gpu_backend;

extern const device_ops host_ops;

/* The rest is from cuda.c, or from no_cuda.c in a build without the toolkit. */
extern const gpu_backend built_in_gpus;

/* Marks a range of this thread's time for NVIDIA's profilers. Ranges nest. */
void device_trace_begin(const char *name);
void device_trace_end(void);

#endif

/* The GPU memory that holds a producer's tensors, as shared buffers: one for each allocation that
 * has a cudaIpc handle, and one for all the pages. */
#ifndef COMMON_TRANSPORT_DIRECT_TENSOR_MEMORY_H
#define COMMON_TRANSPORT_DIRECT_TENSOR_MEMORY_H

#include "common/memory/allocation_watch.h"
#include "common/memory/shared_buffer.h"

/* Starts zeroed. */
typedef struct tensor_memory {
    shared_buffer *buffers;
    size_t buffer_count;

    /* The producer's. */
    device_allocation *allocations; /* by rising address */
    size_t allocation_count;
    size_t allocation_capacity;
    bool has_pages;
    allocation_watch *watch;
} tensor_memory;

/* A tensor with elements, and where its first element lies for those who open the buffers. */
typedef struct placed_tensor {
    const wsync_view *view;
    uint64_t buffer;
    uint64_t offset;
} placed_tensor;

/* Both leave something to close if they fail. The first places the tensors, and reorders them. */
WSYNC_MUST_USE wsync_status tensor_memory_share(tensor_memory *self, wsync_device gpu,
                                                placed_tensor *tensors, size_t count,
                                                int64_t timeout, wsync_error *error);
WSYNC_MUST_USE wsync_status tensor_memory_open(tensor_memory *self, const span *tickets,
                                               size_t count, mapper user, wsync_error *error);
void tensor_memory_close(tensor_memory *self);

/* The rest is for the producer. */
WSYNC_MUST_USE wsync_status tensor_memory_watch(tensor_memory *self, freed_callback on_freed,
                                                wsync_error *error);
/* False once any of it has been freed, even if other memory has taken its address. */
bool tensor_memory_is_intact(const tensor_memory *self);
/* Fails if any part of the tensor has no memory on that GPU. */
WSYNC_MUST_USE wsync_status tensor_memory_check_present(wsync_device gpu, const wsync_view *view,
                                                        wsync_error *error);

#endif

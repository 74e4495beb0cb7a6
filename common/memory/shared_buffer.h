/* Memory that one process allocates and others map: host shared memory, or a GPU's by cudaIpc
 * or as pages. A group's buffers and the transports' rings are both made of these. */
#ifndef COMMON_MEMORY_SHARED_BUFFER_H
#define COMMON_MEMORY_SHARED_BUFFER_H

#include "common/memory/page_range.h"

typedef struct shared_buffer {
    void *data;
    uint64_t size;
    wsync_device device; /* that uses it in this process; WSYNC_CPU for host memory */
    struct shared_region *region;
} shared_buffer;

/* Host memory starts zeroed; a GPU's does not. */
WSYNC_MUST_USE wsync_status shared_buffer_create(shared_buffer *self, wsync_device device,
                                                 uint64_t size, wsync_error *error);

/* The same, but on a GPU it is a page where possible, which only shared_buffer_open_for_reading
 * maps. It waits `timeout` at most for a process that does. */
WSYNC_MUST_USE wsync_status shared_buffer_create_for_readers(shared_buffer *self,
                                                             wsync_device device, uint64_t size,
                                                             int64_t timeout, wsync_error *error);

/* Shares an allocation that the caller owns and keeps alive while anything maps it. */
WSYNC_MUST_USE wsync_status shared_buffer_adopt(shared_buffer *self, wsync_device device,
                                                const device_allocation *allocation,
                                                wsync_error *error);

/* Shares the caller's pages, and keeps none of them alive. To those who open the buffer they lie in
 * a row; here it has no `data`. */
WSYNC_MUST_USE wsync_status shared_buffer_adopt_pages(shared_buffer *self, wsync_device device,
                                                      const device_allocation *pages, size_t count,
                                                      int64_t timeout, wsync_error *error);

/* Appends the encoded ticket that another process or thread opens the buffer with. */
WSYNC_MUST_USE wsync_status shared_buffer_ticket(const shared_buffer *self, blob *ticket,
                                                 wsync_error *error);

/* Maps a buffer for use by `device`: WSYNC_CPU for host memory, a GPU for a GPU's. The ticket is
 * not trusted. Another GPU's memory is tried by peer access. If that fails for a GPU that is not
 * visible, the error says "IPC handle not found for GPU <uuid of `device`>" and names the one
 * offered. A ticket of this process shares the memory itself, which then lives until its last user
 * closes it. */
WSYNC_MUST_USE wsync_status shared_buffer_open(shared_buffer *self, span ticket,
                                               wsync_device device, wsync_error *error);

/* The same for any buffer, which is then read-only if it is pages, or another process's host
 * memory. CUDA has no such mapping of a cudaIpc handle. */
WSYNC_MUST_USE wsync_status shared_buffer_open_for_reading(shared_buffer *self, span ticket,
                                                           mapper user, wsync_error *error);
/* Pins all of a host buffer for the GPU. If that cannot pin read-only memory, the buffer becomes
 * writable. */
WSYNC_MUST_USE wsync_status shared_buffer_pin(shared_buffer *self, wsync_device gpu, void **mapped,
                                              wsync_error *error);

/* Another user in this process, which must be closed too. Any thread. */
shared_buffer shared_buffer_retain(const shared_buffer *self);

/* Unmaps, and frees what was created here. Close in other processes first, and after the device has
 * finished with it. Does nothing to a zeroed buffer, and leaves it zeroed. */
void shared_buffer_close(shared_buffer *self);

#endif

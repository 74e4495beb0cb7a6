/* Memory that one process allocates and others map: host shared memory, or a GPU's by cudaIpc.
 * A group's buffers and the transports' rings are both made of these. */
#ifndef COMMON_MEMORY_SHARED_BUFFER_H
#define COMMON_MEMORY_SHARED_BUFFER_H

#include "common/base/memory.h"
#include "common/device/device.h"

typedef struct shared_buffer {
    void *data;
    uint64_t size;
    wsync_device device; /* that uses it in this process; WSYNC_CPU for host memory */
    struct shared_region *region;
} shared_buffer;

/* Host memory starts zeroed; a GPU's does not. */
WSYNC_MUST_USE wsync_status shared_buffer_create(shared_buffer *self, wsync_device device,
                                                 uint64_t size, wsync_error *error);

/* Shares an allocation that the caller owns and keeps alive while anything maps it. */
WSYNC_MUST_USE wsync_status shared_buffer_adopt(shared_buffer *self, wsync_device device,
                                                const device_allocation *allocation,
                                                wsync_error *error);

/* Appends the encoded ticket that another process or thread opens the buffer with. */
WSYNC_MUST_USE wsync_status shared_buffer_ticket(const shared_buffer *self, blob *ticket,
                                                 wsync_error *error);

/* Maps a buffer for use by `device`: WSYNC_CPU for host memory, a GPU for a GPU's. The ticket is
 * not trusted. A GPU's handle is keyed by its UUID: if no visible GPU has that, the error says
 * "IPC handle not found for GPU <uuid of `device`>" and lists the one offered. If it is another
 * visible GPU's, peer access is tried. A ticket of this process shares the memory itself, which
 * then lives until its last user closes it. */
WSYNC_MUST_USE wsync_status shared_buffer_open(shared_buffer *self, span ticket,
                                               wsync_device device, wsync_error *error);

/* Another user in this process, which must be closed too. Any thread. */
shared_buffer shared_buffer_retain(const shared_buffer *self);

/* Unmaps, and frees what was created here. Close in other processes first, and after the device has
 * finished with it. Does nothing to a zeroed buffer, and leaves it zeroed. */
void shared_buffer_close(shared_buffer *self);

#endif

/* One-sided reads through UCX. Nothing here waits for a peer. One thread at a time may use a worker
 * and what was made from it, and must be in the context of the worker's GPU if it has one. */
#ifndef COMMON_TRANSPORT_RDMA_UCX_H
#define COMMON_TRANSPORT_RDMA_UCX_H

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/settings/settings.h"

enum {
    UCX_MOST_READS = SETTINGS_MAX_SLOTS /* unfinished, on one connection */
};

/* Over TCP, UCX checks no key. */
bool ucx_may_use_tcp(const settings *values);

/* Fails if the settings or the lack of a card rule UCX out. */
WSYNC_MUST_USE wsync_status ucx_check_possible(const settings *values, wsync_error *error);
/* The same, and then loads it. Any thread. */
WSYNC_MUST_USE wsync_status ucx_check(const settings *values, wsync_error *error);

/* Starts zeroed. */
typedef struct ucx_worker {
    void *context;
    void *handle;
    blob address;
    bool reaches_gpu;
    bool may_emulate; /* serve reads in software, from whatever address a peer names */
} ucx_worker;

/* After ucx_check. Close it after a failure too, and after all that was made from it. */
WSYNC_MUST_USE wsync_status ucx_open(ucx_worker *self, const settings *values, bool wants_gpu,
                                     wsync_error *error);
void ucx_close(ucx_worker *self);
/* Both ends must keep calling it. Gives whether anything happened. */
bool ucx_progress(ucx_worker *self);

typedef struct ucx_memory ucx_memory;

/* With a `key` to append to, its holders can read the memory. */
WSYNC_MUST_USE wsync_status ucx_register(ucx_worker *self, void *data, uint64_t size, bool on_gpu,
                                         ucx_memory **made, blob *key, wsync_error *error);
/* Revokes the key. No read into the memory may be unfinished. */
void ucx_unregister(ucx_worker *self, ucx_memory *memory);

/* To one registered range of a peer. Starts zeroed, and must not move while it is open. */
typedef struct ucx_connection {
    void *endpoint;
    void *key;
    void *closing;
    void *reads[UCX_MOST_READS];
    uint64_t posted;
    uint64_t finished; /* reads count only in the order of their posting */
    int8_t failure;
} ucx_connection;

/* After a failure of any of these three, disconnect. */
WSYNC_MUST_USE wsync_status ucx_connect(ucx_connection *self, ucx_worker *worker, span address,
                                        span key, wsync_error *error);
WSYNC_MUST_USE wsync_status ucx_read(ucx_connection *self, ucx_memory *memory, void *target,
                                     uint64_t source, uint64_t size, wsync_error *error);
/* Raises `finished`. */
WSYNC_MUST_USE wsync_status ucx_poll(ucx_connection *self, wsync_error *error);
/* The only way to end a read. Call it, with progress in between, until it gives true: then nothing
 * more is written, and the connection is zeroed. */
bool ucx_disconnect(ucx_connection *self);

#endif

/* What a producer and a consumer each start from. */
#ifndef COMMON_TRANSPORT_RESOURCES_H
#define COMMON_TRANSPORT_RESOURCES_H

#include "common/device/device.h"
#include "common/protocol/event_loop.h"

/* Starts zeroed. */
typedef struct resources {
    settings values;
    uint64_t process; /* that opened it */
    wsync_device gpu; /* WSYNC_CPU until it is given one; then it never changes */
    copy_pool *pool;
    event_loop event_loop; /* the owner starts it */
    /* For a transport whose receivers act together. Under the event loop's lock. */
    void *shared_by_receivers[TRANSPORT_COUNT];
} resources;

WSYNC_MUST_USE wsync_status resources_init(resources *self, const wsync_settings *source,
                                           wsync_error *error);
void resources_destroy(resources *self);

/* The checks of several settings together, which need no handle. The first also puts numbers in the
 * place of `auto`, and the second is a consumer's. */
WSYNC_MUST_USE wsync_status resources_resolve_rank(settings *values, wsync_error *error);
WSYNC_MUST_USE wsync_status resources_check_replica(const settings *values, wsync_error *error);

/* A forked child has the handle, but not its thread, and must leave it alone. */
bool resources_is_inherited(const resources *self);

/* Binds it to the GPU that holds tensors, and refuses a second. `wanted` may be the host. A stream
 * that comes with no tensor on a GPU is taken to be the current GPU's. */
WSYNC_MUST_USE wsync_status resources_claim_gpu(resources *self, wsync_device wanted,
                                                wsync_stream stream, wsync_error *error);
/* Binds it to the thread's current GPU, unless it has one. */
WSYNC_MUST_USE wsync_status resources_claim_current_gpu(resources *self, wsync_error *error);
/* The same for the GPU with this UUID. False if it is not visible. */
bool resources_claim_gpu_by_uuid(resources *self, const gpu_uuid *uuid);

#endif

/* What a producer and a consumer each start from. */
#ifndef COMMON_TRANSPORT_PARTY_H
#define COMMON_TRANSPORT_PARTY_H

#include "common/device/device.h"
#include "common/protocol/pump.h"

/* Starts zeroed. */
typedef struct party {
    settings values;
    uint64_t process; /* that opened it */
    wsync_device gpu; /* WSYNC_CPU until it is given one; then it never changes */
    copy_pool *pool;
    pump pump; /* the owner starts it */
} party;

WSYNC_MUST_USE wsync_status party_init(party *self, const wsync_settings *source,
                                       wsync_error *error);
void party_destroy(party *self);

/* The checks of several settings together, which need no handle. The first also puts numbers in the
 * place of `auto`, and the second is a consumer's. */
WSYNC_MUST_USE wsync_status party_settle_rank(settings *values, wsync_error *error);
WSYNC_MUST_USE wsync_status party_check_replica(const settings *values, wsync_error *error);

/* A forked child has the handle, but not its thread, and must leave it alone. */
bool party_is_inherited(const party *self);

/* Binds it to the GPU that holds tensors, and refuses a second. `wanted` may be the host. A stream
 * that comes with no tensor on a GPU is taken to be the current GPU's. */
WSYNC_MUST_USE wsync_status party_claim_gpu(party *self, wsync_device wanted, wsync_stream stream,
                                            wsync_error *error);
/* Binds it to the thread's current GPU, unless it has one. */
WSYNC_MUST_USE wsync_status party_claim_current_gpu(party *self, wsync_error *error);
/* The same for the GPU with this UUID. False if it is not visible. */
bool party_claim_gpu_by_uuid(party *self, const gpu_uuid *uuid);

#endif

/* The only way into NCCL. The library is loaded on first use, and the copy that the process already
 * has is preferred. Communicators do not block, so every wait here has a deadline.
 *
 * A failure that another rank or the network may have caused is WSYNC_ERR_TRANSPORT. */
#ifndef COMMON_COLLECTIVE_GPU_NCCL_H
#define COMMON_COLLECTIVE_GPU_NCCL_H

#include "common/collective/gpu/nccl_backend.h"

/* The limit on each wait on the host. */
typedef struct nccl_wait_limit {
    int64_t timeout;
    wsync_status (*check)(void *context, int64_t now, wsync_error *error); /* a failure ends it */
    void *context;
} nccl_wait_limit;

typedef struct nccl_communicator nccl_communicator;

/* Fails, with the reason, if there is no usable NCCL. All ranks need the same version code. */
WSYNC_MUST_USE wsync_status nccl_load(int *version, wsync_error *error);

/* After nccl_load: a hash of the GPU's place on its host's bus. */
WSYNC_MUST_USE wsync_status nccl_identify_card(wsync_device device, uint64_t *card,
                                               wsync_error *error);

/* How long to give ranks to connect: on a large machine that takes seconds, however short `timeout`
 * is. Two ranks connect in the first call that needs them to. */
int64_t nccl_time_to_connect(int64_t timeout);

WSYNC_MUST_USE wsync_status nccl_make_id(wsync_device device, nccl_id *id, wsync_error *error);

/* Collective. *self may be set on failure too, and must then be closed. */
WSYNC_MUST_USE wsync_status nccl_open(nccl_communicator **self, wsync_device device,
                                      const nccl_membership *rank_slot, nccl_wait_limit limit,
                                      wsync_error *error);

/* Ends the queued work, whose outputs are then undefined, and makes later calls fail. Any thread;
 * it does not wait. */
void nccl_abort(nccl_communicator *self);

/* Aborts, so first learn that the other ranks have received what was sent. Takes NULL. */
void nccl_close(nccl_communicator *self);

/* One thread at a time. Each returns once its work is on the stream, where it has no deadline of
 * its own: the caller must time it, and abort. Calls that are queued together run side by side. */
WSYNC_MUST_USE wsync_status nccl_queue(nccl_communicator *self, const nccl_call *calls,
                                       size_t count, wsync_stream stream, wsync_error *error);
WSYNC_MUST_USE wsync_status nccl_broadcast(nccl_communicator *self, void *data, uint64_t size,
                                           int source, wsync_stream stream, wsync_error *error);

/* Fails if queued work has met an error, after which it waits for an abort. A dead rank on this
 * host may never show here. */
WSYNC_MUST_USE wsync_status nccl_check(nccl_communicator *self, wsync_error *error);

#endif

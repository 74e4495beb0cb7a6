/* The only way into NCCL. The library is loaded on first use, and the copy that the process already
 * has is preferred. Communicators do not block, so every wait here has a deadline. Only CUDA builds
 * have this. */
#ifndef COMMON_COLLECTIVE_NCCL_H
#define COMMON_COLLECTIVE_NCCL_H

#include "common/base/error.h"
#include "kernels/reduce.h"

/* One rank makes it and must live until all have opened. */
typedef struct nccl_id {
    char bytes[128];
} nccl_id;

/* What bounds each wait on the host. */
typedef struct nccl_patience {
    int64_t timeout;
    wsync_status (*check)(void *context, int64_t now, wsync_error *error); /* a failure ends it */
    void *context;
} nccl_patience;

typedef struct nccl_communicator nccl_communicator;

/* Fails, with the reason, if there is no usable NCCL. All ranks need the same version code. */
WSYNC_MUST_USE wsync_status nccl_load(int *version, wsync_error *error);

WSYNC_MUST_USE wsync_status nccl_make_id(wsync_device device, nccl_id *id, wsync_error *error);

/* Collective. *self may be set on failure too, and must then be closed. */
WSYNC_MUST_USE wsync_status nccl_open(nccl_communicator **self, wsync_device device,
                                      const nccl_id *id, int rank, int ranks,
                                      nccl_patience patience, wsync_error *error);

/* Ends the queued work, whose outputs are then undefined, and makes later calls fail. Any thread;
 * it does not wait. */
void nccl_abort(nccl_communicator *self);

/* Aborts, so first learn that the other ranks have received what was sent. Takes NULL. */
void nccl_close(nccl_communicator *self);

/* One thread at a time. Each returns once its work is on the stream, where it has no deadline of
 * its own: watch it, and abort. Sizes are in bytes, and addresses aligned to their elements. */
WSYNC_MUST_USE wsync_status nccl_all_reduce(nccl_communicator *self, const void *input,
                                            void *output, uint64_t size, reduce_type type,
                                            reduce_operator fold, wsync_stream stream,
                                            wsync_error *error);
WSYNC_MUST_USE wsync_status nccl_all_gather(nccl_communicator *self, const void *input,
                                            void *output, uint64_t size, wsync_stream stream,
                                            wsync_error *error);
WSYNC_MUST_USE wsync_status nccl_broadcast(nccl_communicator *self, void *data, uint64_t size,
                                           int source, wsync_stream stream, wsync_error *error);

#endif

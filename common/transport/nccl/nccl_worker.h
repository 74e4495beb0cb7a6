/* The thread, stream and communicator of one end of the nccl transport.
 *
 * NCCL's kernels wait for ever, and so does a caller that synchronises the device behind one. So
 * every call into NCCL is made by this thread, which is always free to abort. */
#ifndef COMMON_TRANSPORT_NCCL_NCCL_WORKER_H
#define COMMON_TRANSPORT_NCCL_NCCL_WORKER_H

#include <stdatomic.h>

#include "common/collective/gpu/nccl.h"
#include "common/transport/resources.h"

/* A stopped consumer stalls everyone until it is dropped, after `timeout`. The producer waits this
 * much longer before it gives up on the other consumers, and those wait longer still, so that they
 * learn why. */
#define NCCL_PRODUCER_MARGIN (2 * SECOND)
#define NCCL_CONSUMER_MARGIN (3 * SECOND)

/* No honest peer counts this far, so adding to a turn cannot overflow. */
#define NCCL_MAX_TURN (UINT64_C(1) << 62)

enum {
    NCCL_MAX_RANKS = 65536,
    NCCL_MAX_BLOCKS = 64,
    NCCL_WORKER_DEPTH = SETTINGS_MAX_SLOTS,
    NCCL_WORKER_DONE = -1
};

/* On the thread, with the event loop's lock held: does the next piece of work. Gives how long the
 * thread may then sleep, or NCCL_WORKER_DONE. */
typedef int64_t nccl_step(void *context);

/* Starts zeroed. */
typedef struct nccl_worker {
    resources *resources;
    nccl_step *step;
    void *context;
    int64_t margin;
    pthread_t thread;
    bool running;
    int wakeup_fd; /* an eventfd */
    _Atomic int64_t interrupted_at;

    /* The thread's alone. */
    nccl_communicator *communicator;
    wsync_stream stream;
    device_fence *fences[NCCL_WORKER_DEPTH];
    uint64_t queued;
    uint64_t finished;
    int64_t moved_at; /* when work last finished, or was queued with none before it */
} nccl_worker;

/* Both without the lock. Join it after a failed start too; it waits for NCCL_WORKER_DONE. */
WSYNC_MUST_USE wsync_status nccl_worker_start(nccl_worker *self, resources *owner, int64_t margin,
                                              nccl_step *step, void *context, wsync_error *error);
void nccl_worker_join(nccl_worker *self);

/* With the lock held. */
void nccl_worker_wake(nccl_worker *self);
/* From that time on, waits for other ranks to connect fail, until the next open. */
void nccl_worker_interrupt(nccl_worker *self, int64_t at);

/* The rest are called from a step, and release the lock while they work. */

/* Closes the present communicator first. After a failure, here or below, close or open again. */
WSYNC_MUST_USE wsync_status nccl_worker_open(nccl_worker *self, nccl_membership membership,
                                             wsync_error *error);
/* Aborts, and waits for the stream to empty. What was queued may write and send garbage. */
void nccl_worker_close(nccl_worker *self);

/* Adds one to `queued`, which must be less than NCCL_WORKER_DEPTH ahead of `finished`. */
WSYNC_MUST_USE wsync_status nccl_worker_queue(nccl_worker *self, const nccl_call *calls,
                                              size_t count, wsync_error *error);
/* Waits until `finished` grows, or for a wake, or for `until`. */
WSYNC_MUST_USE wsync_status nccl_worker_watch(nccl_worker *self, int64_t until, wsync_error *error);

#endif

/* The UCX worker of one producer or consumer, which all its rings and connections share, and the
 * thread that keeps it going. Neither ever takes the event loop's lock. */
#ifndef COMMON_TRANSPORT_RDMA_RDMA_WORKER_H
#define COMMON_TRANSPORT_RDMA_RDMA_WORKER_H

#include "common/memory/shared_buffer.h"
#include "common/transport/rdma/ucx.h"
#include "common/transport/resources.h"

typedef struct rdma_worker rdma_worker;

/* Gives the owner's worker, which its first user opens and its last closes. Any thread. */
WSYNC_MUST_USE wsync_status rdma_worker_acquire(const resources *owner, rdma_worker **made,
                                                wsync_error *error);
rdma_worker *rdma_worker_retain(rdma_worker *self);
void rdma_worker_release(rdma_worker *self);
/* For a user that will never release it: the owner's later users get a new one. */
void rdma_worker_abandon(rdma_worker *self);

/* The GPU whose memory it can register, or WSYNC_CPU. */
wsync_device rdma_worker_gpu(const rdma_worker *self);

/* Says that there is work, or soon will be. It does not wait, and needs no lock. */
void rdma_worker_wake(rdma_worker *self);

/* Between these two, the calling thread alone uses UCX. */
ucx_worker *rdma_worker_lock(rdma_worker *self);
void rdma_worker_unlock(rdma_worker *self);

/* What the thread does on each turn, with the lock held. */
typedef struct rdma_task {
    bool (*step)(struct rdma_task *self, ucx_worker *locked); /* gives whether anything moved */
    struct rdma_task *next;
} rdma_task;

/* The rest need the lock. */
void rdma_worker_add_task(rdma_worker *self, rdma_task *task);
void rdma_worker_remove_task(rdma_worker *self, rdma_task *task);

/* For memory that peers had a key to, before it is freed. Where UCX serves reads in software, a
 * late one would crash this process, so the worker then keeps the memory until it closes. */
void rdma_worker_retire(rdma_worker *self, const shared_buffer *memory);

#endif

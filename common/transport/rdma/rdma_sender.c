/* The producer's end of the rdma transport. It only exposes rings: consumers read them, so it keeps
 * nothing for any consumer, and has nothing to do when one comes or goes. */
#include "common/transport/rdma/rdma_sender.h"

#include <stdlib.h>

#include "common/transport/rdma/rdma_ring.h"

struct sender {
    rdma_worker *worker;
    const resources *owner;
};

struct exposed_ring {
    rdma_ring ring;
};

static wsync_status create(sender **made, sender_owner owner, wsync_error *error) {
    sender *self = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    self->owner = owner.resources;
    wsync_status status = rdma_worker_acquire(owner.resources, &self->worker, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "at the producer");
        free(self);
        return status;
    }
    *made = self;
    return WSYNC_OK;
}

static void destroy(sender *self) {
    rdma_worker_release(self->worker);
    free(self);
}

static wsync_status expose(sender *self, chunk_ring *ring, exposed_ring **made, blob *ticket,
                           wsync_error *error) {
    exposed_ring *exposed = calloc(1, sizeof(*exposed));
    if (exposed == NULL) {
        return error_no_memory(error);
    }
    wsync_status status =
        rdma_ring_open(&exposed->ring, self->worker, ring, self->owner, ticket, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "at the producer");
        free(exposed);
        return status;
    }
    *made = exposed;
    return WSYNC_OK;
}

static void revoke_ring(exposed_ring *exposed) {
    rdma_ring_close(&exposed->ring);
    free(exposed);
}

/* The consumer is about to connect, which UCX answers only while it is polled. */
static wsync_status admit(sender *self, span peer_info, const span *admitted, size_t count,
                          wsync_error *error) {
    (void)peer_info, (void)admitted, (void)count, (void)error;
    rdma_worker_wake(self->worker);
    return WSYNC_OK;
}

static wsync_status start(sender *self, uint64_t epoch, uint64_t update,
                          const recipient *recipients, size_t count, wsync_error *error) {
    (void)epoch, (void)update, (void)recipients, (void)count, (void)error;
    rdma_worker_wake(self->worker);
    return WSYNC_OK;
}

static void send_chunk(sender *self, const outgoing_chunk *chunk) {
    (void)self, (void)chunk;
}

/* It may go on reading slots that are being refilled, but is never granted a commit. */
static void drop(sender *self, uint64_t consumer, bool finished) {
    (void)self, (void)consumer, (void)finished;
}

static void finish(sender *self) {
    (void)self;
}

static void receive(sender *self, channel_peer from, const message *received) {
    (void)self, (void)from, (void)received;
}

const sender_ops rdma_sender = {.create = create,
                                .destroy = destroy,
                                .expose = expose,
                                .revoke = revoke_ring,
                                .admit = admit,
                                .start = start,
                                .send = send_chunk,
                                .drop = drop,
                                .finish = finish,
                                .receive = receive};

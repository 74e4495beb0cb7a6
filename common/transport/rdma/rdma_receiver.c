/* A consumer's end of the rdma transport: it reads each chunk as soon as that is announced. UCX
 * waits for ever for a stopped peer or a cut link, so the deadlines are here. */
#include "common/transport/rdma/rdma_receiver.h"

#include <stdlib.h>

#include "common/transport/rdma/rdma_reader.h"
#include "common/transport/rdma/ucx_library.h"

#define LONGEST_TRIAL (10 * SECOND)

enum {
    RETRIES = 4,
    TRIAL_BYTES = 256 << 10 /* too many for UCX to read through buffers of its own */
};

struct receiver {
    rdma_reader *reader;
    int64_t timeout;
    uint64_t expected;
    uint64_t arrived;
    int64_t advanced_at;
    int64_t looked_at;
};

static wsync_status check_usable(receiver *self, resources *own, blob *peer_info,
                                 wsync_error *error) {
    (void)peer_info;
    return self == NULL ? ucx_check(&own->values, error) : WSYNC_OK;
}

static wsync_status read_ticket(span bytes, rdma_ticket *ticket, wsync_error *error) {
    if (codec_decode(&rdma_ticket_schema, bytes, ticket, NULL) != WSYNC_OK ||
        ticket->worker.size == 0 || ticket->key.size == 0) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the producer's rdma ticket is malformed");
    }
    /* UCX reads addresses and keys with no length, so another release's could crash it. */
    if (ticket->release != ucx_release()) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "the consumer has UCX " UCX_RELEASE_FORMAT
                         ", but the producer has " UCX_RELEASE_FORMAT
                         "; install the same at both ends",
                         UCX_RELEASE_PARTS(ucx_release()), UCX_RELEASE_PARTS(ticket->release));
    }
    return WSYNC_OK;
}

/* Only a real read shows that the cards reach each other and both rings. It gets less than
 * `timeout`, so that the producer still waits while the next transport is tried. */
static wsync_status try_reading(receiver *self, receiver_owner owner, wsync_error *error) {
    int64_t allowed = SMALLER(self->timeout / 2, LONGEST_TRIAL);
    rdma_reader_add(self->reader, SMALLER(owner.ring->chunk_bytes, TRIAL_BYTES));
    for (int64_t start = clock_now();; clock_sleep(100 * MICROSECOND)) {
        bool is_late = clock_now() - start > allowed;
        uint64_t count = 0;
        TRY(rdma_reader_arrived(self->reader, &count, error));
        if (count > 0) {
            return WSYNC_OK;
        }
        if (is_late || owner.resources->event_loop.waiter.cancelled) {
            return error_set(error, WSYNC_ERR_TIMEOUT,
                             "a first read brought nothing within %g s; set UCX_NET_DEVICES at "
                             "both ends to cards that reach each other",
                             clock_seconds(clock_now() - start));
        }
    }
}

static void destroy(receiver *self) {
    if (self->reader != NULL) {
        rdma_reader_destroy(self->reader);
    }
    free(self);
}

static wsync_status connect_to_ring(receiver *self, receiver_owner owner, wsync_error *error) {
    rdma_ticket ticket;
    TRY(read_ticket(owner.exposed, &ticket, error));
    TRY(rdma_reader_create(&self->reader, owner.resources, owner.ring, &ticket, error));
    wsync_status status = try_reading(self, owner, error);
    if (status == WSYNC_ERR_TRANSPORT && (ticket.on_gpu || owner.ring->device != WSYNC_CPU)) {
        error_add_context(error, "with a ring on a GPU, which needs GPUDirect RDMA (or else set "
                                 "rdma_memory = cpu at both ends)");
    }
    return status;
}

static wsync_status create(receiver **made, receiver_owner owner, wsync_error *error) {
    receiver *self = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    self->timeout = owner.resources->values.timeout;
    wsync_status status = connect_to_ring(self, owner, error);
    if (status != WSYNC_OK) {
        destroy(self);
        return status;
    }
    *made = self;
    return WSYNC_OK;
}

static void stop(receiver *self) {
    rdma_reader_reset(self->reader, RETRIES);
    self->expected = self->arrived = 0;
}

static void start(receiver *self, uint64_t epoch, uint64_t update) {
    (void)epoch, (void)update;
    stop(self);
}

static void expect(receiver *self, uint64_t index, uint64_t size) {
    (void)index;
    if (self->expected++ == self->arrived) {
        self->advanced_at = clock_now();
    }
    rdma_reader_add(self->reader, size);
}

static wsync_status count_arrived(receiver *self, int64_t now, uint64_t *count,
                                  wsync_error *error) {
    TRY(rdma_reader_arrived(self->reader, count, error));
    /* This process may itself have been stopped. */
    if (*count > self->arrived || now - self->looked_at > self->timeout / 2) {
        self->advanced_at = now;
    }
    self->arrived = *count;
    self->looked_at = now;
    if (self->arrived < self->expected && now - self->advanced_at > self->timeout) {
        return error_set(error, WSYNC_ERR_TIMEOUT, "no read over rdma finished for %g s",
                         clock_seconds(self->timeout));
    }
    return WSYNC_OK;
}

static void receive(receiver *self, const message *received) {
    (void)self, (void)received;
}

const receiver_ops rdma_receiver = {.peer_info = check_usable,
                                    .create = create,
                                    .destroy = destroy,
                                    .start = start,
                                    .expect = expect,
                                    .arrived = count_arrived,
                                    .stop = stop,
                                    .receive = receive};

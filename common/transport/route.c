#include "common/transport/route.h"

#include <stdlib.h>

#include "common/control/codec.h"
#include "common/transport/fallback_receiver.h"

/* That a consumer allocates on the producer's word. */
#define LARGEST_OWN_RING_BYTES (UINT64_C(32) << 30)

typedef struct ring_ticket {
    span buffer; /* to map or to read the producer's ring by; empty if its chunks are sent */
    uint64_t chunk_bytes;
    uint64_t slots;
} ring_ticket;

static const codec_field ticket_fields[] = {
    CODEC_FIELD(ring_ticket, buffer, CODEC_BYTES),
    CODEC_FIELD(ring_ticket, chunk_bytes, CODEC_UINT),
    CODEC_FIELD(ring_ticket, slots, CODEC_UINT),
};
static const codec_schema ticket_schema = {ticket_fields, COUNT_OF(ticket_fields)};

static wsync_status make_ring(route *self, wsync_device gpu, const ring_ticket *shape,
                              wsync_error *error) {
    self->ring = self->ring != NULL ? self->ring : calloc(1, sizeof(*self->ring));
    return self->ring == NULL ? error_no_memory(error)
                              : ring_init(self->ring, self->transport->needs_gpus ? gpu : WSYNC_CPU,
                                          shape->chunk_bytes, shape->slots, error);
}

/* Consumers that want different pieces each get a ring, and a consumer with a receiver has a ring
 * for each producer rank. Either way the rings together take about as much memory as one. */
static uint64_t choose_chunk_bytes(const route_request *request, ring_shape usual,
                                   bool has_receiver) {
    const settings *values = request->values;
    uint64_t bytes = usual.chunk_bytes;
    if (request->pieces != NULL) {
        uint64_t rings = LARGER(values->consumers, has_receiver ? (uint64_t)values->world_size : 1);
        bytes = LARGER(bytes / rings, usual.least_chunk_bytes);
    }
    bytes = values->chunk_size != 0 ? values->chunk_size : bytes;
    if (request->pieces != NULL) {
        bytes = SMALLER(bytes, round_up(request->pieces->payload_bytes + 1, 256));
    }
    /* No element is split between chunks, and a tensor is aligned in a slot as in the payload. */
    return bytes - bytes % (bytes >= 4096 ? 256 : 16);
}

/* Gives the ring its memory, and appends whatever consumers need to reach that. */
static wsync_status share_ring(route *self, const route_request *request, blob *buffer,
                               wsync_error *error) {
    const sender_ops *ops = self->transport->sender;
    if (ops != NULL && ops->expose != NULL) {
        return ops->expose(request->sender, self->ring, &self->exposed, buffer, error);
    }
    TRY(self->transport->has_ring_of_pages && !request->is_writable
            ? ring_allocate_for_readers(self->ring, request->values->timeout, error)
            : ring_allocate(self->ring, error));
    return ops == NULL ? shared_buffer_ticket(&self->ring->buffer, buffer, error) : WSYNC_OK;
}

static wsync_status serve_ring(route *self, const route_request *request, blob *ticket,
                               wsync_error *error) {
    bool has_receiver = self->transport->receiver != NULL;
    ring_shape usual = self->transport->usual_ring(request);
    ring_ticket sent = {.chunk_bytes = choose_chunk_bytes(request, usual, has_receiver),
                        .slots =
                            request->values->slots != 0 ? request->values->slots : usual.slots};
    TRY(make_ring(self, request->gpu, &sent, error));
    blob buffer = {0};
    wsync_status status = share_ring(self, request, &buffer, error);
    if (status == WSYNC_OK) {
        sent.buffer = blob_span(&buffer);
        status = codec_encode(&ticket_schema, &sent, ticket, error);
    }
    blob_destroy(&buffer);
    return status;
}

static wsync_status open_ring(route *self, span ticket, receiver_owner owner, wsync_error *error) {
    ring_ticket received;
    TRY(codec_decode(&ticket_schema, ticket, &received, error));
    TRY(make_ring(self, owner.resources->gpu, &received, error));
    if (self->transport->receiver == NULL) {
        return ring_map(self->ring, received.buffer, owner.resources->values.timeout,
                        &owner.resources->event_loop.waiter, error);
    }
    if (ring_bytes(self->ring) > LARGEST_OWN_RING_BYTES) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "the producer's chunk_size and slots make a ring of more than %d GiB",
                         (int)(LARGEST_OWN_RING_BYTES >> 30));
    }
    TRY(self->transport->sender->expose == NULL ? ring_allocate(self->ring, error) : WSYNC_OK);
    owner.ring = self->ring;
    owner.exposed = received.buffer;
    return self->receiver == NULL ? self->transport->receiver->create(&self->receiver, owner, error)
                                  : WSYNC_OK;
}

static wsync_status close_on_failure(route *self, wsync_status status) {
    if (status != WSYNC_OK) {
        route_close(self);
    }
    return status;
}

wsync_status route_serve(route *self, transport_kind kind, uint64_t generation,
                         const route_request *request, blob *ticket, wsync_error *error) {
    *self = (route){.transport = transport_ops_of(kind), .generation = generation};
    const mapping_ops *mapping = self->transport->mapping;
    return close_on_failure(self, mapping != NULL
                                      ? mapping->share(&self->mapping, request, ticket, error)
                                      : serve_ring(self, request, ticket, error));
}

wsync_status route_open(route *self, transport_kind kind, uint64_t generation, span ticket,
                        const manifest *tensors, receiver_owner owner, wsync_error *error) {
    self->transport = transport_ops_of(kind);
    self->generation = generation;
    const mapping_ops *mapping = self->transport->mapping;
    resources *own = owner.resources;
    mapper user = {own->gpu, own->values.timeout, &own->event_loop.waiter};
    return close_on_failure(self, mapping != NULL
                                      ? mapping->open(&self->mapping, ticket, tensors, user, error)
                                      : open_ring(self, ticket, owner, error));
}

const receiver_ops *route_receiver_ops(const route *self) {
    return self->has_fallen_back ? &fallback_receiver : self->transport->receiver;
}

wsync_status route_fall_back(route *self, receiver_owner owner, uint64_t first,
                             wsync_error *error) {
    /* Only then is it sure to write to the ring no more. */
    route_receiver_ops(self)->destroy(self->receiver);
    self->receiver = NULL;
    self->has_fallen_back = true;
    owner.ring = self->ring;
    return fallback_receiver_create(&self->receiver, owner, first, error);
}

void route_release(route *self, event_loop *loop) {
    bool keeps_receiver = false;
    if (self->receiver != NULL && route_receiver_ops(self)->is_worth_keeping != NULL) {
        event_loop_lock(loop);
        keeps_receiver = route_receiver_ops(self)->is_worth_keeping(self->receiver);
        event_loop_unlock(loop);
    }
    if (keeps_receiver) {
        ring_close(self->ring);
        self->generation = 0;
    } else {
        route_close(self);
    }
}

void route_close(route *self) {
    if (self->receiver != NULL) {
        route_receiver_ops(self)->destroy(self->receiver);
    }
    if (self->exposed != NULL) {
        self->transport->sender->revoke(self->exposed);
    }
    if (self->mapping != NULL) {
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): only these functions make one
        self->transport->mapping->close(self->mapping);
    }
    if (self->ring != NULL) {
        ring_close(self->ring);
        free(self->ring);
    }
    *self = (route){0};
}

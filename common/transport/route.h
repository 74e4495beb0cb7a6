/* A route is the memory that one transport needs between a producer and its consumers. The producer
 * serves it and gets a ticket for it, and a consumer opens it by that ticket. */
#ifndef COMMON_TRANSPORT_ROUTE_H
#define COMMON_TRANSPORT_ROUTE_H

#include "common/memory/ring.h"
#include "common/transport/transport.h"

/* Starts zeroed. */
typedef struct route {
    const transport_ops *transport;
    uint64_t generation; /* the producer's name for it; 0 if it is closed */
    chunk_ring *ring;    /* exactly one of these two is set */
    tensor_mapping *mapping;
    receiver *receiver;    /* on a consumer, if the transport has one */
    exposed_ring *exposed; /* on the producer, if receivers read its ring themselves */
    bool has_fallen_back;  /* so `receiver` is a fallback_receiver, for this update only */
} route;

/* Both leave the route closed if they fail. */
WSYNC_MUST_USE wsync_status route_serve(route *self, transport_kind kind, uint64_t generation,
                                        const route_request *request, blob *ticket,
                                        wsync_error *error);
/* Without the event loop's lock. The ticket is not trusted. It fills in the owner's ring. */
WSYNC_MUST_USE wsync_status route_open(route *self, transport_kind kind, uint64_t generation,
                                       span ticket, const manifest *tensors, receiver_owner owner,
                                       wsync_error *error);

/* Those of a consumer's `receiver`. */
const receiver_ops *route_receiver_ops(const route *self);
/* Without the lock, once the receiver is stopped: replaces it with one that gets the chunks from
 * `first` on by TRANSPORT_FALLBACK. It fills in the owner's ring. */
WSYNC_MUST_USE wsync_status route_fall_back(route *self, receiver_owner owner, uint64_t first,
                                            wsync_error *error);

/* As route_close, but keeps a receiver that is worth keeping, for the next route_open. */
void route_release(route *self, event_loop *loop);
/* After the device has finished with it, and without the event loop's lock. Leaves it zeroed. */
void route_close(route *self);

#endif

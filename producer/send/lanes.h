/* A producer's lanes, and the senders that serve some of them. The first TRANSPORT_COUNT lanes
 * carry the whole stream, each by the transport of that number; any others carry the pieces that
 * some consumers want. */
#ifndef PRODUCER_SEND_LANES_H
#define PRODUCER_SEND_LANES_H

#include "producer/producer.h"

WSYNC_MUST_USE wsync_status lanes_create(wsync_producer *self, wsync_error *error);
void lanes_destroy(wsync_producer *self);

/* Finds or makes the lane of the current update for these wants, which are not trusted. */
WSYNC_MUST_USE wsync_status lanes_find(wsync_producer *self, transport_kind kind, span wants,
                                       size_t *index, wsync_error *error);

/* Frees the lanes and senders of the transports in the mask. */
void lanes_release(wsync_producer *self, unsigned transports);
/* Frees the rings that no consumer holds, except whole ones that have been of use. */
void lanes_prune(wsync_producer *self);

/* What the lane carries in the current update. */
static inline const manifest *lanes_stream(const wsync_producer *self, const lane *carrier) {
    return carrier->wants.size > 0 ? &carrier->pieces.pieces : self->update.tensors;
}

#endif

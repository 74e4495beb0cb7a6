/* Between the producer's state machine and its senders. The event loop's lock is held, unless
 * noted. */
#ifndef PRODUCER_SEND_DISPATCH_H
#define PRODUCER_SEND_DISPATCH_H

#include "producer/producer.h"

/* Without the lock: makes the transport's sender, if it needs one, and asks it whether the
 * consumer with these peer info can take part. */
WSYNC_MUST_USE wsync_status dispatch_admit(wsync_producer *self, transport_kind kind,
                                           uint64_t consumer, span peer_info, wsync_error *error);
/* Without the lock, before an offer: has consumers ask again if one was refused, and whoever stood
 * in its way may have gone. */
void dispatch_reconsider(wsync_producer *self);
/* Without the lock: ends the senders of the transports in the mask. */
void dispatch_dismiss(wsync_producer *self, unsigned transports);

/* Once it is known who takes part. */
WSYNC_MUST_USE wsync_status dispatch_start(wsync_producer *self, wsync_error *error);
/* After the chunk has been announced. */
WSYNC_MUST_USE wsync_status dispatch_chunk(wsync_producer *self, size_t lane_index, uint64_t chunk,
                                           uint64_t size, wsync_error *error);
/* Tells the senders of each consumer that reads no more. */
void dispatch_review(wsync_producer *self);
/* Without the lock, after the last review. */
void dispatch_finish(wsync_producer *self);

void dispatch_receive(wsync_producer *self, transport_kind kind, channel_peer from,
                      const message *received);

#endif

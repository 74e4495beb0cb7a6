/* The producer's ends of the transports that carry chunks to a consumer's own ring. The event
 * loop's lock is held, unless noted. */
#ifndef PRODUCER_SEND_SENDERS_H
#define PRODUCER_SEND_SENDERS_H

#include "common/transport/transport.h"
#include "producer/machine/machine.h"

/* A sender's last refusal of a consumer. */
typedef struct sender_refusal {
    bool stands;
    uint64_t members; /* the sum of the ids of the consumers that it had admitted */
} sender_refusal;

/* Starts zeroed, but for its first three members. */
typedef struct senders {
    resources *own;
    producer_machine *machine;
    trust trust; /* the producer's */
    sender *active[TRANSPORT_COUNT];
    sender_refusal refusals[TRANSPORT_COUNT];
    uint64_t changes; /* rises whenever a consumer that was refused might now be admitted */

    unsigned started;  /* a bit for each transport whose sender is in the present update */
    uint64_t *carried; /* the numbers of the peers that those still send to, rising */
    size_t carried_count;
    size_t carried_capacity;
    blob scratch;
} senders;

/* Without the lock: ends the senders of the transports in the mask, but for those that are worth
 * keeping. The second ends all. */
void senders_release(senders *self, unsigned transports);
void senders_close(senders *self);
void senders_destroy(senders *self);

/* Without the lock: makes the transport's sender, if it needs one, and asks it whether this
 * consumer can take part. */
WSYNC_MUST_USE wsync_status senders_admit(senders *self, transport_kind kind, uint64_t consumer,
                                          span peer_info, wsync_error *error);
/* Before an offer: notices if the consumers that stood in a refused one's way have changed. */
void senders_reconsider(senders *self);

/* Once it is known who reads what, and who gets deltas. */
WSYNC_MUST_USE wsync_status senders_start(senders *self, wsync_error *error);
/* After the chunk has been announced: sends it to those readers of the packer that get deltas, or
 * to the others. */
void senders_send(senders *self, transport_kind kind, size_t packer, bool gets_deltas,
                  outgoing_chunk chunk);
/* The same two for a consumer that has asked to fall back. Its chunks are counted from its first.
 */
WSYNC_MUST_USE wsync_status senders_start_fallback(senders *self, const peer *reader,
                                                   wsync_error *error);
void senders_send_fallback(senders *self, const peer *reader, outgoing_chunk chunk);
/* Tells the senders of each consumer that reads no more. */
void senders_review(senders *self);
/* Without the lock, after the last review. */
void senders_finish(senders *self);

void senders_receive(senders *self, channel_peer from, const message *received);

#endif

/* Carries chunks from the producer's ring into a ring of each consumer's own, for the transports
 * whose ends share no memory. The state machines never see its messages: to them a chunk is
 * announced and acked as over any ring.
 *
 * Every operation is called with the event loop's lock held, on any thread, and must not wait,
 * unless it says otherwise. A sender or a receiver may have a thread of its own, which takes that
 * lock to send. */
#ifndef COMMON_TRANSPORT_SENDER_RECEIVER_H
#define COMMON_TRANSPORT_SENDER_RECEIVER_H

#include "common/memory/ring.h"
#include "common/transport/resources.h"

enum {
    /* Peer info is what a consumer's end tells the producer's, in each attach and accept. */
    MAX_PEER_INFO_BYTES = 4096
};

/* ---- The producer's end: one for each transport, which outlasts updates and routes. ---- */

typedef struct sender sender;
typedef struct exposed_ring exposed_ring;

/* A consumer that has accepted. Its `peer_info` is not trusted, and is borrowed for the call. */
typedef struct recipient {
    channel_peer address;
    uint64_t consumer;
    size_t sequence; /* of chunks; recipients with the same number get the same bytes */
    span peer_info;
    bool stays_on_host; /* an unencrypted transport must keep its chunks off any network */
} recipient;

typedef struct sender_owner {
    resources *resources;
    /* With the lock held: this sender can serve the consumer no more in this update. `drop`
     * follows, at any later time. The consumer may get the rest over tcp (see
     * transport_can_fall_back), and then keeps the chunks that its receiver has counted. */
    void (*lose)(void *context, uint64_t consumer, const wsync_error *cause);
    void *context;
} sender_owner;

/* A chunk that is complete in its slot, and stays so until all the sequence's recipients that are
 * still in the update have acked it. */
typedef struct outgoing_chunk {
    size_t sequence;
    uint64_t index; /* 0, 1, 2 and so on in each sequence */
    const shared_buffer *ring;
    char *data;
    uint64_t size;
    uint64_t ring_bytes;
} outgoing_chunk;

typedef struct sender_ops {
    /* Both without the lock. `create` fails, with the reason, if this end cannot use the transport.
     * After `destroy` a ring is read only if the sender has retained it. */
    wsync_status (*create)(sender **self, sender_owner owner, wsync_error *error);
    void (*destroy)(sender *self);

    /* Optional, both without the lock, for a transport whose receivers read the producer's ring
     * themselves. `expose` gives the ring, which has only a shape, its memory, and appends what a
     * receiver needs to read it. `revoke` comes before the ring is closed, and may follow
     * `destroy`. */
    wsync_status (*expose)(sender *self, chunk_ring *ring, exposed_ring **exposed, blob *ticket,
                           wsync_error *error);
    void (*revoke)(exposed_ring *exposed);

    /* Optional. Fails, with the reason, if the consumer cannot join those already admitted. */
    wsync_status (*admit)(sender *self, span peer_info, const span *admitted, size_t count,
                          wsync_error *error);

    /* Once for each update that has recipients, before its first chunk. TRANSPORT_FALLBACK's is
     * also called later, to add one. */
    wsync_status (*start)(sender *self, uint64_t epoch, uint64_t update,
                          const recipient *recipients, size_t count, wsync_error *error);
    /* Just after the chunk's announcement. A failure is reported through `lose`. */
    void (*send)(sender *self, const outgoing_chunk *chunk);
    /* The consumer reads no more of this update: it has `finished` by acking every chunk, or
     * not. */
    void (*drop)(sender *self, uint64_t consumer, bool finished);
    /* Without the lock, after every `start`, once all have been dropped. It may wait, within
     * `timeout`, until no work of its own on a GPU reads a ring. */
    void (*finish)(sender *self);
    /* Optional, between updates. True if it reads no ring, and holds what is slow to make again. It
     * then outlasts a release of the rings. */
    bool (*is_worth_keeping)(const sender *self);

    /* For each MESSAGE_TRANSPORT of the present update, from a consumer that is in it. The body is
     * not trusted. */
    void (*receive)(sender *self, channel_peer from, const message *received);
} sender_ops;

/* ---- A consumer's end: one for each open route, and so for each producer that it reads. ---- */

typedef struct receiver receiver;

typedef struct receiver_owner {
    resources *resources;
    channel_peer socket;  /* to the producer */
    const char *endpoint; /* of that producer; borrowed for the call */
    uint64_t consumer;
    size_t producers; /* that this consumer reads at once */

    /* The consumer's own, which outlives the receiver. If the producer's is exposed, it has only a
     * shape, and `create` gives it its memory. */
    chunk_ring *ring;
    span exposed; /* the ticket from `expose`; not trusted, and borrowed for the call */
} receiver_owner;

typedef struct receiver_ops {
    /* Optional, without the lock. Appends this end's peer info, or fails with the reason why it
     * cannot use the transport. `self` is NULL before an attach, and not before an accept. */
    wsync_status (*peer_info)(receiver *self, resources *own, blob *peer_info, wsync_error *error);

    /* Both without the lock, on any thread. After `destroy` nothing writes to the ring. */
    wsync_status (*create)(receiver **self, receiver_owner owner, wsync_error *error);
    void (*destroy)(receiver *self);

    /* Just before the accept. */
    void (*start)(receiver *self, uint64_t epoch, uint64_t update);
    /* The next chunk has been announced. Its slot is free, and 0 < size <= chunk_bytes. */
    void (*expect)(receiver *self, uint64_t index, uint64_t size);
    /* Gives how many chunks have arrived whole, or the failure that ends its part in the update, as
     * when an expected one is overdue. Called often while the caller waits. A thread that sees a
     * chunk arrive calls event_loop_wake. */
    wsync_status (*arrived)(receiver *self, int64_t now, uint64_t *count, wsync_error *error);
    /* Optional, without the lock, on the caller's thread: completes an arrived chunk in its
     * slot. */
    wsync_status (*collect)(receiver *self, uint64_t index, wsync_error *error);
    /* The update is over for this consumer, for whatever reason, though the caller may not know
     * yet, and may be in `collect`. Work that is still queued on a GPU must end soon by itself. */
    void (*stop)(receiver *self);
    /* Optional, between updates. True if it writes to no ring, and holds what is slow to make
     * again. It then outlasts a release of the ring's memory, and serves the next ring at that
     * address. */
    bool (*is_worth_keeping)(const receiver *self);

    /* For each MESSAGE_TRANSPORT between `start` and `stop`. The body is not trusted. */
    void (*receive)(receiver *self, const message *received);
} receiver_ops;

#endif

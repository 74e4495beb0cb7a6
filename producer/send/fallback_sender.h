/* Sends the rest of an update to the consumers whose transport has failed: it copies their chunks
 * from the ring to host memory, and gives those to TRANSPORT_FALLBACK. It has a thread, since the
 * caller may be waiting for another rank, which in turn waits for such a consumer. */
#ifndef PRODUCER_SEND_FALLBACK_SENDER_H
#define PRODUCER_SEND_FALLBACK_SENDER_H

#include "producer/send/route_table.h"

/* Starts zeroed, but for `routes`. */
typedef struct fallback_sender {
    route_table *routes;
    pthread_t thread;
    bool is_running;
    bool is_stopping;

    /* The thread's alone. */
    struct host_copy *copies; /* by packer */
    blob readers;
    wsync_stream stream;
} fallback_sender;

/* With the lock held, on any thread: starts once a consumer has asked. */
void fallback_sender_review(fallback_sender *self);
/* Without the lock, once no consumer is in the update. Afterwards it reads no ring. */
void fallback_sender_stop(fallback_sender *self);

#endif

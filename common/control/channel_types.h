/* The limits and types that every kind of channel has; see channel.h. */
#ifndef COMMON_CONTROL_CHANNEL_TYPES_H
#define COMMON_CONTROL_CHANNEL_TYPES_H

#include "common/base/error.h"
#include "common/base/memory.h"

#define CHANNEL_MAX_MESSAGE_BYTES (UINT64_C(512) << 20)
/* A producer takes less, since it has many peers. */
#define CHANNEL_MAX_REQUEST_BYTES (UINT64_C(64) << 20)

enum {
    /* A message to a listener is cut into frames of this size. ZeroMQ buffers one whole frame even
     * from a client that has shown no key yet, so this bounds the memory that such a client
     * takes. */
    CHANNEL_REQUEST_FRAME_BYTES = 64 << 10,
    CHANNEL_QUEUED_MESSAGES = 1024, /* for each peer, each way */
    CHANNEL_LINGER_MS = 1000 /* a close can take all of it if a peer closes at the same moment */
};

/* To a listener, one connection, and never 0; a reconnection is a new peer. To a connector, the
 * number of one of its sockets, of which the first is 0. */
typedef uint64_t channel_peer;

typedef enum channel_result {
    CHANNEL_SENT,
    CHANNEL_FULL,       /* the peer has stopped reading */
    CHANNEL_UNREACHABLE /* not connected, or no longer */
} channel_result;

/* Bulk bytes to send as a message's second frame, without copying them. They are read until
 * `release` is called, exactly once and on any thread, which also happens if the send fails. */
typedef struct channel_bulk {
    char *data;
    size_t size;
    void (*release)(void *data, void *context);
    void *context;
} channel_bulk;

#endif

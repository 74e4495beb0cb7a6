/* Keeps ZeroMQ's threads awake, at both ends, while an update on a GPU is under way.
 *
 * A message passes through one thread in each process. Waking both from idle cores takes 150 to
 * 400 us, against 30 us if they have just run, and an update has six such hops in a row. These
 * messages carry nothing, never reach a state machine, and may be lost. */
#ifndef COMMON_PROTOCOL_KEEP_AWAKE_H
#define COMMON_PROTOCOL_KEEP_AWAKE_H

#include "common/protocol/message.h"

#define KEEP_AWAKE_INTERVAL (100 * MICROSECOND)

enum {
    KEEP_AWAKE_PEERS = 8, /* one for each GPU of a host */
    /* How many a peer gets without sending any message back, so that a stopped peer's queue cannot
     * fill. */
    KEEP_AWAKE_ALLOWANCE = 32
};

typedef struct keep_awake_peer {
    channel_peer address;
    int allowance;
} keep_awake_peer;

/* Starts zeroed. It keeps the peers that most recently offered or accepted an update. */
typedef struct keep_awake {
    keep_awake_peer peers[KEEP_AWAKE_PEERS];
    uint64_t joined; /* peers so far */
    int64_t sent_at;
} keep_awake;

/* For every message that arrives. */
void keep_awake_note_message(keep_awake *self, channel_peer from, message_type type);

/* Sends a MESSAGE_KEEP_AWAKE or MESSAGE_OFFER_SOON to the peers, at most once in
 * KEEP_AWAKE_INTERVAL. */
void keep_awake_send(keep_awake *self, outbox out, message_type type, int64_t now);

#endif

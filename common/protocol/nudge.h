/* Keeps ZeroMQ's threads awake, at both ends, while an update on a GPU is under way.
 *
 * A message passes through one thread in each process. Waking both from idle cores takes 150 to
 * 400 us, against 30 us if they have just run, and an update has six such hops in a row. Nudges
 * carry nothing, never reach a state machine, and may be lost. */
#ifndef COMMON_PROTOCOL_NUDGE_H
#define COMMON_PROTOCOL_NUDGE_H

#include "common/protocol/message.h"

#define NUDGE_INTERVAL (100 * MICROSECOND)

enum {
    NUDGE_PARTNERS = 8, /* one for each GPU of a host */
    /* How many a partner gets without a word in return, so that a stopped one's queue cannot
     * fill. */
    NUDGE_ALLOWANCE = 32
};

typedef struct nudge_partner {
    channel_peer address;
    int allowance;
} nudge_partner;

/* Starts zeroed. Its partners are the peers that most recently offered or accepted an update. */
typedef struct nudger {
    nudge_partner partners[NUDGE_PARTNERS];
    uint64_t joined; /* partners so far */
    int64_t sent_at;
} nudger;

/* For every message that arrives. */
void nudger_hear(nudger *self, channel_peer from, message_type type);

/* Sends a MESSAGE_NUDGE or MESSAGE_ALERT to the partners, at most once in NUDGE_INTERVAL. */
void nudger_send(nudger *self, outbox out, message_type type, int64_t now);

#endif

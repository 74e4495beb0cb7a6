/* What a relay and its producer say to each other about the relay's consumers: their states go up,
 * and invitations and drops come down. It runs on the upstream event loop, so it goes on while the
 * relay's thread sends.
 *
 * The calls are for that thread, with no lock held. The upstream lock is taken before the
 * downstream one. */
#ifndef RELAY_UPLINK_H
#define RELAY_UPLINK_H

#include <stdatomic.h>

#include "consumer/input/input.h"

/* Who is to get one update. */
typedef struct invitations {
    uint64_t update; /* upstream */
    int64_t accept_timeout;
    blob optional; /* ids, like the next two, that have not been passed on yet */
    blob awaited;
    blob dropped;
    wsync_error why_dropped; /* only the message is used */
} invitations;

/* Starts zeroed. */
typedef struct uplink {
    input *upstream;
    wsync_producer *downstream;
    atomic_bool has_offer;    /* that the relay has not taken yet */
    atomic_bool is_in_circle; /* it is among the consumers behind itself */

    /* The rest is under the upstream lock, and starts again with each session. */
    uint64_t epoch;
    uint64_t session;
    uint64_t offered; /* the last update */
    uint64_t handled; /* the one between uplink_begin and uplink_end, or 0 */
    bool is_open;     /* that one is open downstream, so invitations go straight there */
    invitations invited;

    blob rows; /* what was last sent, like the next three */
    bool has_sent;
    uint64_t sent_about;
    uint64_t sent_ended;
    blob fresh_rows;
    int64_t surveyed_at;
    int64_t pinged_at;
} uplink;

/* It must outlive `upstream`, and `downstream` must too. */
void uplink_start(uplink *self, input *upstream, wsync_producer *downstream);
void uplink_destroy(uplink *self);

/* For the update that was just taken. Gives whether it is by invitation, and if so how long the
 * invited consumers have to accept it. */
bool uplink_begin(uplink *self, int64_t *accept_timeout);
/* In the downstream `before_offer`: passes on the invitations so far, and later ones as they come.
 */
void uplink_open(uplink *self);
/* `report` is optional, and goes to the producer. If the relay `owes_confirmation` of its commit,
 * that follows, or else its `failure` if that is not NULL. */
void uplink_end(uplink *self, const wsync_report *report, bool owes_confirmation,
                const wsync_error *failure);

#endif

/* Whose turn it is with the spare: the worker's, to fill it, or the engine's, to read it. It is
 * pure: events and the time go in. It touches no thread, socket or clock. */
#ifndef CONSUMER_ATOMIC_SPARE_OWNER_H
#define CONSUMER_ATOMIC_SPARE_OWNER_H

#include "consumer/atomic/replica_vote.h"

typedef enum turn_holder {
    TURN_NOBODY,
    TURN_WORKER,
    TURN_ENGINE
} turn_holder;

typedef enum fill_result {
    FILL_UNTOUCHED, /* the spare holds what it held */
    FILL_DIRTY,
    FILL_COMPLETE
} fill_result;

/* Starts zeroed but for its first member. */
typedef struct spare_owner {
    int64_t longest_hold; /* of a version for an engine that has missed it */
    turn_holder holder;
    update_id staged; /* complete, and not yet offered */
    update_id asked;  /* that the worker writes, or waits to */

    /* An engine that polls while the spare is being filled would never find it whole under a
     * trainer that publishes back to back. So what it missed is held for its next poll. */
    update_id missed;
    int64_t held_since;
    int64_t polled_at;
    int64_t poll_gap;
    unsigned lapses; /* holds that ran out since the last offer; each doubles the next */
} spare_owner;

/* The worker has an offer. It may write once `holder` is TURN_WORKER, which any event may make
 * it. */
void spare_owner_ask(spare_owner *self, update_id offered, int64_t now);
/* Gives the time at which it must next be called. */
int64_t spare_owner_tick(spare_owner *self, int64_t now);
void spare_owner_fill(spare_owner *self, fill_result result, int64_t now);

/* The engine polls: fills in the vote's updates, and pins a staged one until spare_owner_settle. */
void spare_owner_vote(spare_owner *self, replica_vote *vote, int64_t now);
/* The turn stays the engine's only if the verdict is an offer. */
void spare_owner_settle(spare_owner *self, const poll_verdict *verdict, int64_t now);
/* The update that was offered has ended. */
void spare_owner_end(spare_owner *self, int64_t now);

#endif

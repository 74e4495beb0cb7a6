/* Who owns the spare: the receive thread, to fill it, or the engine, to read it. It is
 * pure: events and the time go in. It touches no thread, socket or clock. */
#ifndef CONSUMER_ATOMIC_SPARE_OWNER_H
#define CONSUMER_ATOMIC_SPARE_OWNER_H

#include "consumer/atomic/replica_vote.h"

typedef enum spare_holder {
    OWNER_NOBODY,
    OWNER_THREAD,
    OWNER_ENGINE
} spare_holder;

typedef enum fill_result {
    FILL_UNTOUCHED, /* the spare holds what it held */
    FILL_DIRTY,
    FILL_COMPLETE
} fill_result;

/* Its user may read every field, but changes them only by the calls below. */
typedef struct spare_owner {
    int64_t longest_hold; /* of a version for an engine that has missed it */
    spare_holder holder;
    update_id staged; /* complete, and not yet offered */
    update_id asked;  /* that the thread writes, or waits to */

    /* An engine that polls while the spare is being filled would never find it whole under a
     * trainer that publishes back to back. So what it missed is held for its next poll. */
    update_id missed;
    int64_t held_since;
    int64_t polled_at;
    int64_t poll_gap;
    unsigned lapses; /* holds that ran out since the last offer; each doubles the next */
} spare_owner;

void spare_owner_init(spare_owner *self, int64_t longest_hold);

/* The thread has an offer. It may write once `holder` is OWNER_THREAD, which any event may make
 * it. */
void spare_owner_ask(spare_owner *self, update_id offered, int64_t now);
/* Gives the time at which it must next be called. */
int64_t spare_owner_tick(spare_owner *self, int64_t now);
void spare_owner_fill(spare_owner *self, fill_result result, int64_t now);

/* The engine polls: fills in the vote's updates, and reserves a staged one until
 * spare_owner_note_verdict. */
void spare_owner_vote(spare_owner *self, replica_vote *vote, int64_t now);
/* The engine keeps the spare only if the verdict is an offer. */
void spare_owner_note_verdict(spare_owner *self, const poll_verdict *verdict, int64_t now);
/* The update that was offered has ended. */
void spare_owner_end(spare_owner *self, int64_t now);

#endif

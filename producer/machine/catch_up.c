/* Offering the latest update again to those that lack it, and taking offers back.
 *
 * An offer that a consumer's caller has seen cannot be cancelled without failing that caller's
 * apply. So withdrawing only asks: a consumer that has not taken its offer gives it back, and one
 * that has is sent the update. */
#include "producer/machine/machine.h"

#define FIRST_RETRY (500 * MILLISECOND)
#define LONGEST_RETRY (30 * SECOND)

/* A consumer that does not say what it holds is taken to keep what it has committed. */
void catch_up_note_held(const producer_machine *self, peer *from, const message *received) {
    if (received->held_update != 0 || received->state == WSYNC_DIRTY) {
        from->lag.holds = received->held_epoch == self->epoch ? received->held_update : 0;
    }
}

static void note_outcome(peer *member, int64_t now) {
    peer_lag *lag = &member->lag;
    if (member->phase == PEER_COMMITTED) {
        lag->retry_delay = lag->retry_at = 0;
    } else if (member->phase == PEER_FAILED && !lag->is_postponed) {
        /* An atomic consumer shows its engine's state, and so never says that its spare is dirty.
         * One that still holds an update says so again with its next ping. */
        lag->holds = 0;
        lag->is_postponed = true;
        lag->retry_delay = SMALLER(LARGER(2 * lag->retry_delay, FIRST_RETRY), LONGEST_RETRY);
        lag->retry_at = now + lag->retry_delay;
    }
}

void catch_up_close(producer_machine *self) {
    FOR_OWN_PEERS(member, self) {
        note_outcome(member, self->ticked_at);
        member->lag.is_postponed = member->lag.is_invited = member->lag.gave_back = false;
    }
    self->is_withdrawing = false;
}

static bool is_available(const peer *known, int64_t now) {
    return known->phase == PEER_IDLE && !known->gone && !known->silent &&
           now >= known->lag.retry_at;
}

/* The ranks of a replica take an update together, so one that is behind must wait until all of
 * them are available. */
static bool can_catch_up(const producer_machine *self, const peer *known, int64_t now) {
    if (known->lag.holds >= self->latest || !is_available(known, now)) {
        return false;
    }
    if (known->ranks <= 1) {
        return true;
    }
    uint64_t available = 0;
    FOR_OWN_PEERS(sibling, self) {
        available += peer_is_sibling(known, sibling) && is_available(sibling, now);
    }
    return available >= known->ranks;
}

bool producer_machine_has_consumer_behind(const producer_machine *self, int64_t now) {
    FOR_OWN_PEERS(known, self) {
        if (can_catch_up(self, known, now)) {
            return true;
        }
    }
    return false;
}

static void invite_replica(producer_machine *self, const peer *member) {
    FOR_OWN_PEERS(sibling, self) {
        if (peer_is_sibling(member, sibling) && sibling->phase == PEER_IDLE) {
            sibling->lag.is_invited = true;
            peer_offer(self, sibling);
        }
    }
}

void catch_up_withdraw(producer_machine *self, int64_t now) {
    self->is_withdrawing = true;
    self->withdrawn_at = now;
    FOR_OWN_PEERS(asked, self) {
        if (asked->phase == PEER_OFFERED) {
            peer_send_in_update(self, asked, (message){.type = MESSAGE_WITHDRAW});
        }
    }
}

void producer_machine_withdraw(producer_machine *self, int64_t now) {
    if (self->phase == PRODUCER_OFFERING && !self->is_withdrawing) {
        catch_up_withdraw(self, now);
        (void)producer_machine_tick_update(self, now);
    }
}

static int64_t await_withdrawn(producer_machine *self, int64_t now) {
    FOR_OWN_PEERS(member, self) {
        /* A rank that has accepted needs the rest of its replica, so those that gave their
         * offers back get them again. */
        if (member->phase == PEER_READING && !member->answered) {
            invite_replica(self, member);
        }
    }
    int64_t timeout = self->values->timeout;
    /* The publish still wants these consumers if it was cut short, so they get longer. */
    bool is_wanted = self->wait.cut_short_by > 0;
    int64_t grace = is_wanted ? self->wait.cut_short_by : self->values->accept_grace;
    int64_t last = self->withdrawn_at + LARGER(grace, SHORTEST_ANSWER);
    int64_t last_progress = is_wanted ? LARGER(last, self->wait.deadline) : last;
    int64_t end = now;
    FOR_OWN_PEERS(asked, self) {
        if (asked->phase == PEER_OFFERED && !asked->silent) {
            int64_t engaged_until = SMALLER(asked->progress_at, last_progress) + timeout;
            end = LARGER(end, LARGER(last, asked->engaged ? engaged_until : 0));
        }
    }
    return end;
}

/* A catch-up stays on offer for as long as its consumers are busy, unless another consumer has
 * accepted it or is due for a retry. */
static bool should_stay_open(producer_machine *self, int64_t now) {
    bool is_awaited = false;
    bool has_waiting_rank = false;
    FOR_OWN_PEERS(member, self) {
        if ((member->phase == PEER_READING && member->answered) ||
            (member->phase == PEER_FAILED && now >= member->lag.retry_at)) {
            return false;
        }
        is_awaited = is_awaited || (member->phase == PEER_OFFERED && !member->silent);
        has_waiting_rank = has_waiting_rank || member->phase == PEER_READING;
    }
    self->quorum_at = !has_waiting_rank ? 0 : self->quorum_at != 0 ? self->quorum_at : now;
    return is_awaited &&
           (!has_waiting_rank || now - self->quorum_at < self->values->accept_timeout);
}

int64_t catch_up_deadline(producer_machine *self, int64_t now) {
    if (!self->is_withdrawing) {
        FOR_OWN_PEERS(known, self) {
            note_outcome(known, now);
            if (can_catch_up(self, known, now)) {
                invite_replica(self, known);
            }
        }
        if (should_stay_open(self, now)) {
            return now + FIRST_RETRY;
        }
        catch_up_withdraw(self, now);
    }
    return await_withdrawn(self, now);
}

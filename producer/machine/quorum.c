/* A consumer that has accepted sits in its apply, and serves nothing, until the offer ends. So
 * it must not be made to wait there for those that the quorum lacks.
 *
 * While too few are connected, the offer is withheld. If enough are, but some do not accept, the
 * offer is cut short after a timeout: those that have accepted get the update, and the publish
 * goes on in a further round for the rest. */
#include "producer/machine/machine.h"

static bool is_present(const peer *known) {
    return !known->gone && !known->silent;
}

static bool has_whole_replica(producer_machine *self, peer *known) {
    uint64_t present = 0;
    FOR_SIBLINGS(sibling, self, known) {
        present += is_present(sibling);
    }
    return present >= known->ranks;
}

static bool are_enough_present(producer_machine *self) {
    size_t count = 0;
    for (size_t i = 0; i < self->peer_count && count < self->rules.quorum; i++) {
        peer *known = &self->peers[i];
        count +=
            known->phase == PEER_COMMITTED || (is_present(known) && has_whole_replica(self, known));
    }
    return count >= self->rules.quorum;
}

static bool is_for_quorum(const producer_machine *self) {
    return self->values->rank <= 0 && !self->rules.by_invitation && !self->rules.catches_up &&
           !self->is_withdrawing;
}

/* How long before its deadline a withheld offer goes out anyway, to those that are connected. */
static int64_t last_chance(const producer_machine *self) {
    return SMALLER(LARGER(self->values->accept_grace, SHORTEST_ANSWER),
                   self->values->accept_timeout / 2);
}

void quorum_start(producer_machine *self, int64_t now) {
    quorum_wait *wait = &self->wait;
    wait->deadline = wait->is_resumed ? LARGER(wait->deadline, now + last_chance(self))
                                      : now + self->values->accept_timeout;
    wait->is_withheld =
        self->rules.may_withhold && is_for_quorum(self) && !are_enough_present(self);
}

bool quorum_withholds(const producer_machine *self, const peer *known) {
    /* One that has connected again since an earlier round must not count twice. */
    for (size_t i = 0; self->wait.is_resumed && i < self->peer_count; i++) {
        if (self->peers[i].id == known->id && self->peers[i].phase == PEER_COMMITTED) {
            return true;
        }
    }
    return self->wait.is_withheld;
}

static int64_t review_withheld(producer_machine *self, int64_t now) {
    int64_t due = self->wait.deadline - last_chance(self);
    if (now < due && !are_enough_present(self)) {
        return due;
    }
    self->wait.is_withheld = false;
    for (size_t i = 0; i < self->peer_count; i++) {
        peer_offer(self, &self->peers[i]);
    }
    return INT64_MAX;
}

static int64_t review_accepted(producer_machine *self, int64_t now) {
    size_t accepted = 0;
    int64_t due = INT64_MAX;
    int64_t timeout = 0;
    FOR_PEERS(known, self) {
        bool is_held = known->phase == PEER_READING && known->answered;
        accepted += is_held || known->phase == PEER_COMMITTED;
        if (is_held && known->accepted_at + known->timeout < due) {
            timeout = known->timeout;
            due = known->accepted_at + timeout;
        }
    }
    if (accepted >= self->rules.quorum || due >= self->wait.deadline) {
        return INT64_MAX;
    }
    if (now < due) {
        return due;
    }
    self->wait.cut_short_by = timeout;
    catch_up_withdraw(self, now);
    return INT64_MAX;
}

int64_t quorum_review(producer_machine *self, int64_t now) {
    return !is_for_quorum(self)     ? INT64_MAX
           : self->wait.is_withheld ? review_withheld(self, now)
           : self->rules.may_resume ? review_accepted(self, now)
                                    : INT64_MAX;
}

bool producer_machine_end_round(producer_machine *self) {
    size_t committed = 0;
    for (size_t i = 0; i < self->peer_count; i++) {
        committed += self->peers[i].phase == PEER_COMMITTED;
    }
    if (self->wait.cut_short_by == 0 || committed >= self->rules.quorum) {
        return false;
    }
    self->phase = PRODUCER_IDLE;
    catch_up_close(self);
    FOR_OWN_PEERS(known, self) {
        known->is_settled = known->phase == PEER_COMMITTED ||
                            (known->phase == PEER_FAILED && (known->answered || known->gone));
        if (!known->is_settled) {
            peer_clear_outcome(known);
        }
    }
    self->wait.cut_short_by = 0;
    self->wait.is_resumed = true;
    return true;
}

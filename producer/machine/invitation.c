/* The caller's choice of who takes part in an update: inviting consumers, and dropping them. */
#include "producer/machine/machine.h"

static bool is_among(const peer *known, const uint64_t *ids, size_t count) {
    for (size_t i = 0; !known->left && i < count; i++) {
        if (ids[i] == known->id) {
            return true;
        }
    }
    return false;
}

static void invite(producer_machine *self, peer *invited, bool awaited, int64_t now) {
    if (invited->invitation != INVITATION_AWAITED) {
        invited->invitation = awaited ? INVITATION_AWAITED : INVITATION_OPTIONAL;
    }
    if (invited->phase == PEER_IDLE && (invited->gone || invited->silent)) {
        if (!invited->gone) {
            error_write(&invited->failure, WSYNC_ERR_TIMEOUT, "it has been silent for %.1f s",
                        clock_seconds(now - invited->heard_at));
        }
        invited->phase = PEER_FAILED;
    }
    peer_offer(self, invited);
}

void producer_machine_invite(producer_machine *self, const uint64_t *ids, size_t count,
                             bool awaited, int64_t now) {
    if (!self->rules.by_invitation || self->phase != PRODUCER_OFFERING) {
        return;
    }
    for (size_t i = 0; i < self->peer_count; i++) {
        if (is_among(&self->peers[i], ids, count)) {
            invite(self, &self->peers[i], awaited, now);
        }
    }
    (void)producer_machine_tick_update(self, now);
}

void producer_machine_end_inviting(producer_machine *self, int64_t now) {
    self->is_inviting = false;
    self->offered_at = now;
    (void)producer_machine_tick_update(self, now);
}

int64_t invitation_deadline(producer_machine *self, int64_t now) {
    const settings *values = self->values;
    if (self->is_inviting) {
        return now + values->timeout;
    }
    bool is_any_undecided = false;
    bool is_any_awaited = false;
    int64_t engaged_until = 0;
    FOR_PEERS(asked, self) {
        if (peer_is_in_update(asked) && !asked->answered) {
            is_any_undecided = true;
            is_any_awaited = is_any_awaited || asked->invitation == INVITATION_AWAITED;
        }
        if (asked->phase == PEER_OFFERED && asked->engaged) {
            engaged_until = LARGER(engaged_until, asked->progress_at + values->timeout);
        }
    }
    if (!is_any_undecided) {
        return now;
    }
    self->quorum_at = is_any_awaited ? 0 : self->quorum_at != 0 ? self->quorum_at : now;
    int64_t last = self->offered_at + values->accept_timeout;
    int64_t end = is_any_awaited ? last : SMALLER(self->quorum_at + values->accept_grace, last);
    /* One that is already mapping memory is waited for, while it makes progress. */
    return LARGER(end, SMALLER(engaged_until, last + values->timeout));
}

static bool can_be_dropped(const peer *member) {
    return peer_is_in_update(member) && member->phase != PEER_GRANTED;
}

static void drop_siblings(producer_machine *self, peer *dropped) {
    FOR_SIBLINGS(sibling, self, dropped) {
        if (can_be_dropped(sibling)) {
            sibling->is_dropped = true;
            replica_fail_with(self, sibling, dropped);
        }
    }
}

void producer_machine_drop(producer_machine *self, const uint64_t *ids, size_t count,
                           const char *reason, int64_t now) {
    wsync_error cause = WSYNC_ERROR_INIT;
    error_write(&cause, WSYNC_ERR_ABORTED, "%s", reason);
    FOR_OWN_PEERS(named, self) {
        if (!is_among(named, ids, count)) {
            continue;
        }
        if (can_be_dropped(named)) {
            named->failure = cause;
            named->is_dropped = true;
            peer_dismiss(self, named, PEER_FAILED, self->phase == PRODUCER_OFFERING);
            named->answered = true;
        } else if (!peer_is_in_update(named)) {
            peer_send(self, named,
                      (message){.type = MESSAGE_ABORT,
                                .status = cause.status,
                                .reason = span_of_text(cause.message),
                                .dropped = true});
        }
    }
    /* In a second pass, so that a consumer that was named has the caller's reason, and not that of
     * another rank's failure. */
    FOR_OWN_PEERS(named, self) {
        if (named->is_dropped && is_among(named, ids, count)) {
            drop_siblings(self, named);
        }
    }
    (void)producer_machine_tick_update(self, now);
}

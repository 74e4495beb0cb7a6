/* Takes the consumers through an update, from the offer to each one's outcome. */
#include <stdarg.h>
#include <stdio.h>

#include "producer/machine/machine.h"

bool peer_is_in_update(const peer *member) {
    return member->phase == PEER_OFFERED || member->phase == PEER_READING ||
           member->phase == PEER_PREPARED || member->phase == PEER_GRANTED;
}

void peer_send_in_update(producer_machine *self, peer *to, message sent) {
    sent.update = self->offer.update;
    peer_send(self, to, sent);
}

void peer_dismiss(producer_machine *self, peer *dismissed, peer_phase outcome, bool unsent) {
    dismissed->phase = outcome;
    dismissed->answered = false;
    dismissed->wanted = TRANSPORT_AUTO;
    dismissed->check.is_waiting = false;
    dismissed->unanswered_abort = self->offer.update;
    wsync_error told = dismissed->failure;
    peer_send_in_update(self, dismissed,
                        (message){.type = MESSAGE_ABORT,
                                  .status = told.status,
                                  .reason = span_of_text(told.message),
                                  .unsent = unsent,
                                  .dropped = dismissed->is_dropped});
}

void peer_drop(producer_machine *self, peer *dropped, wsync_status status, const char *format,
               ...) {
    if (!peer_is_in_update(dropped)) {
        return;
    }
    char reason[sizeof(dropped->failure.message)];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(reason, sizeof(reason), format, arguments);
    va_end(arguments);
    peer_phase was = dropped->phase;
    const char *when = was == PEER_OFFERED   ? "before accepting"
                       : was == PEER_GRANTED ? "before confirming its commit"
                                             : "during the transfer";
    error_write(&dropped->failure, status, "%s %s", reason, when);
    peer_dismiss(self, dropped, PEER_FAILED, self->phase == PRODUCER_GATHERING);
    if (was == PEER_READING || was == PEER_PREPARED) {
        replica_lose(self, dropped);
    }
}

static void note_publication(producer_machine *self, const message *offer, int64_t now) {
    const message *last = &self->offer;
    if (self->publications == 0 || offer->version != last->version ||
        offer->partial != last->partial || (offer->partial && offer->base != last->base)) {
        self->history[self->publications++ % COUNT_OF(self->history)] =
            (publication){offer->version, now};
    }
}

void producer_machine_set_lane(producer_machine *self, size_t lane, transport_kind kind,
                               uint64_t generation) {
    self->lanes[lane] = (lane_state){.kind = kind, .generation = generation};
    self->lane_count = LARGER(self->lane_count, lane + 1);
}

wsync_status producer_machine_offer(producer_machine *self, const message *offer, int64_t now,
                                    wsync_error *error) {
    uint64_t update = self->offer.update + 1;
    if (offer->partial && self->latest == 0) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "a partial update builds on this producer's previous version, and there "
                         "is none; publish a full update first");
    }
    if (!self->catches_up && !self->wait.is_resumed) {
        note_publication(self, offer, now);
        self->latest = update;
    }
    self->offer = *offer;
    self->offer.type = MESSAGE_OFFER;
    self->offer.update = update;
    self->phase = PRODUCER_GATHERING;
    self->is_inviting = self->by_invitation;
    self->offered_at = now;
    self->quorum_at = 0;
    quorum_start(self, now);
    for (size_t i = 0; i < self->lane_count; i++) {
        self->lanes[i].announced = 0;
        self->lanes[i].done = false;
    }
    for (size_t i = 0; i < self->peer_count; i++) {
        peer_offer(self, &self->peers[i]);
    }
    if (self->values->rank > 0 || self->catches_up) {
        (void)producer_machine_tick_update(self, now); /* its consumer list may be empty */
    }
    return WSYNC_OK;
}

static void receive_while_reading(producer_machine *self, peer *from, const message *received) {
    const lane_state *lane = &self->lanes[from->lane];
    if (received->type == MESSAGE_ACK && received->index == from->acked &&
        from->acked < lane->announced) {
        from->acked++;
    } else if (received->type == MESSAGE_PREPARED && lane->done && from->acked == lane->announced) {
        from->loader_tensors = received->loader_tensors;
        if (received->why_loader.size > 0) {
            (void)message_failure(&(message){.reason = received->why_loader}, &from->why_loader);
        }
        if (self->checks_reads) {
            from->read_check = READ_CHECK_DUE;
        } else {
            replica_prepare(self, from);
        }
    } else if (received->type != MESSAGE_PING) {
        peer_drop(self, from, WSYNC_ERR_PROTOCOL, "it spoke out of turn");
    }
}

void peer_receive_update(producer_machine *self, peer *from, const message *received, int64_t now) {
    if (!peer_is_in_update(from) || received->type == MESSAGE_UNKNOWN ||
        (received->type == MESSAGE_PING && !received->working)) {
        return;
    }
    from->progress_at = now;
    if (received->type == MESSAGE_FAIL) {
        bool was_granted = from->phase == PEER_GRANTED;
        (void)message_failure(received, &from->failure);
        from->phase = PEER_FAILED;
        from->answered = true;
        from->wanted = TRANSPORT_AUTO;
        from->check.is_waiting = false;
        if (!was_granted) {
            replica_lose(self, from);
        }
    } else if (from->check.is_waiting && received->type != MESSAGE_PING) {
        peer_drop(self, from, WSYNC_ERR_PROTOCOL, "it spoke out of turn");
    } else if (received->type == MESSAGE_CHECK) {
        check_receive(self, from, received, now);
    } else if (from->phase == PEER_OFFERED) {
        peer_receive_while_offered(self, from, received);
    } else if (from->phase == PEER_READING) {
        receive_while_reading(self, from, received);
    } else if (from->phase == PEER_GRANTED && received->type == MESSAGE_COMMITTED) {
        from->phase = PEER_COMMITTED;
        from->lag.holds = self->offer.update;
        from->is_staged = received->staged;
        from->publications = self->publications;
    }
    (void)producer_machine_tick_update(self, now);
}

static bool owes_answer(const producer_machine *self, const peer *member) {
    if (member->phase != PEER_READING) {
        return member->phase == PEER_GRANTED;
    }
    const lane_state *lane = &self->lanes[member->lane];
    return !member->check.is_waiting && member->read_check == READ_CHECK_NONE &&
           (lane->done || member->acked < lane->announced);
}

int64_t producer_machine_tick_update(producer_machine *self, int64_t now) {
    int64_t timeout = self->values->timeout;
    int64_t next = now + timeout;
    for (size_t i = 0; i < self->peer_count; i++) {
        replica_review(self, &self->peers[i]);
        check_review(self, &self->peers[i], now);
    }
    if (self->phase == PRODUCER_GATHERING) {
        next = producer_machine_tick_gathering(self, now);
    }
    for (size_t i = 0; i < self->peer_count; i++) {
        peer *member = &self->peers[i];
        if (owes_answer(self, member) && now - member->progress_at > timeout) {
            peer_drop(self, member, WSYNC_ERR_TIMEOUT, "it made no progress for %g s",
                      clock_seconds(timeout));
        }
    }
    return next;
}

bool producer_machine_readers(const producer_machine *self, size_t lane, uint64_t *acked) {
    *acked = UINT64_MAX;
    for (size_t i = 0; i < self->peer_count; i++) {
        const peer *reader = &self->peers[i];
        if (reader->phase == PEER_READING && reader->lane == lane) {
            *acked = SMALLER(*acked, reader->acked);
        }
    }
    return *acked != UINT64_MAX;
}

static void send_to_readers(producer_machine *self, size_t lane, message sent, int64_t now) {
    for (size_t i = 0; i < self->peer_count; i++) {
        peer *reader = &self->peers[i];
        if (reader->phase == PEER_READING && reader->lane == lane) {
            if (!owes_answer(self, reader)) {
                reader->progress_at = now;
            }
            if (sent.type == MESSAGE_CHUNK) {
                sent.delta_size = reader->is_patched ? self->lanes[lane].delta_bytes : 0;
                sent.base = sent.delta_size > 0 ? reader->base : 0;
            }
            peer_send_in_update(self, reader, sent);
        }
    }
}

void producer_machine_announce(producer_machine *self, size_t lane, uint64_t size, span entries,
                               int64_t now) {
    lane_state *state = &self->lanes[lane];
    message chunk = {
        .type = MESSAGE_CHUNK, .index = state->announced, .size = size, .entries = entries};
    send_to_readers(self, lane, chunk, now);
    state->announced++;
}

void producer_machine_done(producer_machine *self, size_t lane, span entries, span digests,
                           int64_t now) {
    lane_state *state = &self->lanes[lane];
    message done = {.type = MESSAGE_DONE,
                    .index = state->announced,
                    .entries = entries,
                    .digests = digests,
                    .base = self->offer.base};
    send_to_readers(self, lane, done, now);
    state->done = true;
}

bool producer_machine_begin_read_check(producer_machine *self) {
    bool is_due = false;
    for (peer *member = self->peers; member < self->peers + self->peer_count; member++) {
        if (member->phase == PEER_READING && member->read_check == READ_CHECK_DUE) {
            member->read_check = READ_CHECK_RUNNING;
            is_due = true;
        }
    }
    return is_due;
}

void producer_machine_pass_read_check(producer_machine *self, int64_t now) {
    for (peer *member = self->peers; member < self->peers + self->peer_count; member++) {
        if (member->phase == PEER_READING && member->read_check == READ_CHECK_RUNNING) {
            member->progress_at = now;
            replica_prepare(self, member);
        }
    }
}

bool producer_machine_settled(const producer_machine *self) {
    for (size_t i = 0; i < self->peer_count; i++) {
        if (peer_is_in_update(&self->peers[i])) {
            return false;
        }
    }
    return self->phase != PRODUCER_GATHERING;
}

void producer_machine_abort(producer_machine *self, const wsync_error *cause) {
    bool unsent = self->phase == PRODUCER_GATHERING;
    self->is_inviting = false;
    self->phase = PRODUCER_SENDING;
    for (size_t i = 0; i < self->peer_count; i++) {
        peer *member = &self->peers[i];
        if (peer_is_in_update(member)) {
            error_write(&member->failure, WSYNC_ERR_ABORTED, "%s%s",
                        member->phase == PEER_GRANTED ? "its commit was not confirmed: " : "",
                        cause->message);
            peer_dismiss(self, member, PEER_FAILED, unsent);
        }
    }
}

void peer_clear_outcome(peer *member) {
    member->phase = PEER_IDLE;
    member->invitation = INVITATION_NONE;
    member->read_check = READ_CHECK_NONE;
    member->check.has_passed = member->is_dropped = false;
    member->loader_tensors = 0;
    member->why_loader.message[0] = '\0';
    member->answered = member->is_settled = false;
    member->engaged = member->is_duplicate_rank = false;
    member->bytes = 0;
    member->is_patched = false;
    member->why_full[0] = '\0';
    member->transport = TRANSPORT_AUTO;
    member->passed_over.message[0] = '\0';
}

void producer_machine_close_update(producer_machine *self) {
    self->phase = PRODUCER_IDLE;
    catch_up_close(self);
    for (size_t i = 0; i < self->peer_count; i++) {
        peer *member = &self->peers[i];
        /* One that is gone needs naming only once. */
        member->left =
            member->left || (member->gone && (member->phase != PEER_IDLE || self->by_invitation));
        peer_clear_outcome(member);
    }
    self->wait = (quorum_wait){0};
    self->by_invitation = false;
    self->refusal.status = WSYNC_OK;
}

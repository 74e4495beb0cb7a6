/* Takes the consumers through an update, from the offer to each one's outcome. */
#include <stdarg.h>
#include <stdio.h>

#include "producer/machine/machine.h"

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
    error_write(&dropped->failure, status, "%s %s%s", reason, when,
                status == WSYNC_ERR_TIMEOUT ? "; if it is only slow, raise the producer's timeout"
                                            : "");
    peer_dismiss(self, dropped, PEER_FAILED, self->phase == PRODUCER_OFFERING);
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

void producer_machine_set_packer(producer_machine *self, size_t packer, transport_kind kind,
                                 uint64_t generation) {
    self->packers[packer] = (packer_state){.kind = kind, .generation = generation};
    self->packer_count = LARGER(self->packer_count, packer + 1);
}

wsync_status producer_machine_offer(producer_machine *self, const message *offer, offer_rules rules,
                                    int64_t now, wsync_error *error) {
    uint64_t update = self->offer.update + 1;
    if (offer->partial && self->latest == 0) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "a partial update builds on this producer's previous version, and there "
                         "is none; publish a full update first");
    }
    self->rules = rules;
    self->rules.quorum = rules.quorum != 0 ? rules.quorum : self->values->consumers;
    if (!rules.catches_up && !self->wait.is_resumed) {
        note_publication(self, offer, now);
        self->latest = update;
    }
    self->offer = *offer;
    self->offer.type = MESSAGE_OFFER;
    self->offer.update = update;
    self->phase = PRODUCER_OFFERING;
    self->is_inviting = self->rules.by_invitation;
    self->offered_at = now;
    self->quorum_at = 0;
    quorum_start(self, now);
    for (size_t i = 0; i < self->packer_count; i++) {
        self->packers[i].announced = 0;
        self->packers[i].done = false;
    }
    for (size_t i = 0; i < self->peer_count; i++) {
        peer_offer(self, &self->peers[i]);
    }
    if (self->values->rank > 0 || self->rules.catches_up) {
        (void)producer_machine_tick_update(self, now); /* its consumer list may be empty */
    }
    return WSYNC_OK;
}

static void receive_while_reading(producer_machine *self, peer *from, const message *received) {
    const packer_state *packer = &self->packers[from->packer];
    if (received->type == MESSAGE_ACK && received->index == from->acked &&
        from->acked < packer->announced) {
        from->acked++;
    } else if (received->type == MESSAGE_PREPARED && packer->done &&
               from->acked == packer->announced) {
        from->loader_tensors = received->loader_tensors;
        if (received->why_loader.size > 0) {
            (void)message_failure(&(message){.reason = received->why_loader}, &from->why_loader);
        }
        if (self->rules.checks_reads) {
            from->read_check = READ_CHECK_DUE;
        } else {
            replica_prepare(self, from);
        }
    } else if (received->type == MESSAGE_FALLBACK) {
        fallback_receive(self, from, received);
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
        fallback_remember(self, from);
    }
    (void)producer_machine_tick_update(self, now);
}

static bool owes_answer(const producer_machine *self, const peer *member) {
    if (member->phase != PEER_READING) {
        return member->phase == PEER_GRANTED;
    }
    const packer_state *packer = &self->packers[member->packer];
    return !member->check.is_waiting && member->read_check == READ_CHECK_NONE &&
           (packer->done || member->acked < packer->announced);
}

int64_t producer_machine_tick_update(producer_machine *self, int64_t now) {
    int64_t timeout = self->values->timeout;
    int64_t next = now + timeout;
    for (size_t i = 0; i < self->peer_count; i++) {
        replica_review(self, &self->peers[i]);
        check_review(self, &self->peers[i], now);
    }
    if (self->phase == PRODUCER_OFFERING) {
        next = producer_machine_tick_offer(self, now);
    }
    FOR_OWN_PEERS(member, self) {
        if (owes_answer(self, member) && now - member->progress_at > timeout) {
            peer_drop(self, member, WSYNC_ERR_TIMEOUT, "it made no progress for %g s",
                      clock_seconds(timeout));
        }
    }
    return next;
}

bool producer_machine_readers(const producer_machine *self, size_t packer, uint64_t *acked) {
    *acked = UINT64_MAX;
    FOR_PEERS(reader, self) {
        if (reader->phase == PEER_READING && reader->packer == packer) {
            *acked = SMALLER(*acked, reader->acked);
        }
    }
    return *acked != UINT64_MAX;
}

/* NULL if the reader can take deltas. */
static const char *why_no_deltas(const peer *reader, const update_range *base) {
    if (base == NULL) {
        return "deltas travel only over tcp";
    }
    if (reader->base == 0) {
        return reader->why_full[0] != '\0' ? reader->why_full : "it did not ask for a delta";
    }
    if (base->last == 0) {
        return "the producer has no base, since its last update ended early";
    }
    return reader->base < base->first || reader->base > base->last
               ? "it missed the update that is the producer's base"
               : NULL;
}

void producer_machine_choose_deltas(producer_machine *self, size_t packer,
                                    const update_range *base) {
    FOR_OWN_PEERS(reader, self) {
        if (reader->phase != PEER_READING || reader->packer != packer) {
            continue;
        }
        const char *reason = why_no_deltas(reader, base);
        reader->gets_deltas = reason == NULL;
        if (reason != reader->why_full) {
            (void)snprintf(reader->why_full, sizeof(reader->why_full), "%s", reason ? reason : "");
        }
    }
}

static void send_to_readers(producer_machine *self, size_t packer, message sent, int64_t now) {
    uint64_t delta_size = sent.delta_size;
    FOR_OWN_PEERS(reader, self) {
        if (reader->phase == PEER_READING && reader->packer == packer) {
            if (!owes_answer(self, reader)) {
                reader->progress_at = now;
            }
            if (sent.type == MESSAGE_CHUNK) {
                sent.delta_size = reader->gets_deltas ? delta_size : 0;
                sent.base = sent.delta_size > 0 ? reader->base : 0;
            }
            peer_send_in_update(self, reader, sent);
        }
    }
}

void producer_machine_announce(producer_machine *self, size_t packer, uint64_t size,
                               uint64_t delta_size, span entries, int64_t now) {
    packer_state *state = &self->packers[packer];
    message chunk = {.type = MESSAGE_CHUNK,
                     .index = state->announced,
                     .size = size,
                     .delta_size = delta_size,
                     .entries = entries};
    send_to_readers(self, packer, chunk, now);
    state->announced++;
    state->last_size = size;
}

void producer_machine_set_base(producer_machine *self, uint64_t base) {
    self->offer.base = base;
}

void producer_machine_done(producer_machine *self, size_t packer, span entries, span digests,
                           int64_t now) {
    packer_state *state = &self->packers[packer];
    message done = {.type = MESSAGE_DONE,
                    .index = state->announced,
                    .entries = entries,
                    .digests = digests,
                    .base = self->offer.base};
    send_to_readers(self, packer, done, now);
    state->done = true;
}

bool producer_machine_begin_read_check(producer_machine *self) {
    bool is_due = false;
    FOR_OWN_PEERS(member, self) {
        if (member->phase == PEER_READING && member->read_check == READ_CHECK_DUE) {
            member->read_check = READ_CHECK_RUNNING;
            is_due = true;
        }
    }
    return is_due;
}

void producer_machine_pass_read_check(producer_machine *self, int64_t now) {
    FOR_OWN_PEERS(member, self) {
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
    return self->phase != PRODUCER_OFFERING;
}

const peer *producer_machine_member(const producer_machine *self, uint64_t consumer) {
    FOR_PEERS(known, self) {
        if (known->id == consumer && peer_is_in_update(known)) {
            return known;
        }
    }
    return NULL;
}

void producer_machine_abort(producer_machine *self, const wsync_error *cause) {
    bool unsent = self->phase == PRODUCER_OFFERING;
    self->is_inviting = false;
    self->phase = PRODUCER_SENDING;
    FOR_OWN_PEERS(member, self) {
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
    member->gets_deltas = member->fallback.has_begun = member->fallback.is_asked = false;
    member->why_full[0] = '\0';
    member->transport = TRANSPORT_AUTO;
    member->passed_over.message[0] = '\0';
}

void producer_machine_close_update(producer_machine *self) {
    self->phase = PRODUCER_IDLE;
    catch_up_close(self);
    fallback_end_pauses(self);
    FOR_OWN_PEERS(member, self) {
        /* A consumer that is gone has now been in a report, and can be forgotten. */
        member->left = member->left ||
                       (member->gone && (member->phase != PEER_IDLE || self->rules.by_invitation));
        peer_clear_outcome(member);
    }
    self->wait = (quorum_wait){0};
    self->rules.by_invitation = false;
    self->refusal.status = WSYNC_OK;
}

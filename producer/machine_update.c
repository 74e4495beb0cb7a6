#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/base/log.h"
#include "common/transport/transport.h"
#include "producer/machine.h"

bool peer_is_in_update(const peer *member) {
    return member->phase == PEER_OFFERED || member->phase == PEER_READING ||
           member->phase == PEER_GRANTED;
}

static void send_in_update(producer_machine *self, peer *to, message sent) {
    sent.update = self->offer.update;
    peer_send(self, to, sent);
}

/* Gives it the outcome whose reason is already in `failure`. */
static void dismiss(producer_machine *self, peer *dismissed, peer_phase outcome) {
    dismissed->phase = outcome;
    dismissed->answered = false;
    dismissed->wanted = TRANSPORT_AUTO;
    wsync_error told = dismissed->failure;
    send_in_update(self, dismissed,
                   (message){.type = MESSAGE_ABORT,
                             .status = told.status,
                             .reason = span_of_text(told.message)});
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
    const char *when = dropped->phase == PEER_OFFERED   ? "before accepting"
                       : dropped->phase == PEER_READING ? "during the transfer"
                                                        : "before confirming its commit";
    error_write(&dropped->failure, status, "%s %s", reason, when);
    dismiss(self, dropped, PEER_FAILED);
}

void peer_offer(producer_machine *self, peer *to) {
    if (self->phase != PRODUCER_GATHERING || to->phase != PEER_IDLE || to->silent || to->gone) {
        return;
    }
    message offer = self->offer;
    if (offer.manifest == to->manifest) {
        offer.entries = (span){0};
    } else if (offer.manifest != 0) {
        to->manifest = offer.manifest;
    }
    to->phase = PEER_OFFERED;
    peer_send(self, to, offer);
}

/* Partial updates of one version may each carry other tensors. Added ones have no manifest to tell
 * by, so they are taken for the same only after a failure. */
static bool repeats_last_attempt(const producer_machine *self, const message *offer) {
    const message *last = &self->offer;
    if (self->first_attempt == 0 || offer->version != last->version ||
        offer->partial != last->partial) {
        return false;
    }
    return !offer->partial ||
           (offer->manifest == last->manifest && (offer->manifest != 0 || self->fell_short));
}

/* A partial update builds on the last update that was attempted, even if that failed: otherwise a
 * consumer could take this one and silently lack the tensors of that one. */
static wsync_status choose_base(producer_machine *self, const message *offer, wsync_error *error) {
    if (offer->partial && self->first_attempt == 0) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "a partial update builds on this producer's previous version, and there "
                         "is none; publish a full update first");
    }
    if (!repeats_last_attempt(self, offer)) {
        self->base = self->first_attempt;
        self->first_attempt = self->offer.update + 1;
    }
    return WSYNC_OK;
}

wsync_status producer_machine_offer(producer_machine *self, const message *offer, int64_t now,
                                    wsync_error *error) {
    TRY(choose_base(self, offer, error));
    uint64_t update = self->offer.update + 1;
    self->offer = *offer;
    self->offer.type = MESSAGE_OFFER;
    self->offer.update = update;
    self->offer.base = offer->partial ? self->base : 0;
    self->phase = PRODUCER_GATHERING;
    self->offered_at = now;
    self->quorum_at = 0;
    for (int kind = 0; kind < TRANSPORT_COUNT; kind++) {
        self->lanes[kind].announced = 0;
        self->lanes[kind].done = false;
    }
    for (size_t i = 0; i < self->peer_count; i++) {
        peer_offer(self, &self->peers[i]);
    }
    return WSYNC_OK;
}

static void receive_accept(producer_machine *self, peer *from, const message *accept) {
    transport_kind kind = transport_from_name(accept->transport);
    if (kind == TRANSPORT_AUTO || accept->generation == 0 ||
        accept->generation != self->lanes[kind].generation) {
        peer_drop(self, from, WSYNC_ERR_PROTOCOL, "it chose a route that is not on offer");
        return;
    }
    from->phase = PEER_READING;
    from->answered = true;
    from->wanted = TRANSPORT_AUTO;
    from->transport = kind;
    from->mapped |= 1U << kind;
    from->acked = 0;
    if (accept->reason.size > 0) {
        (void)message_failure(accept, &from->passed_over);
    }
    if (from->logged != kind) {
        from->logged = kind;
        log_write(WSYNC_LOG_INFO, "consumer %s uses %s%s%s", from->name, transport_name(kind),
                  accept->reason.size > 0 ? "; passed over " : "", from->passed_over.message);
    }
}

static void receive_while_offered(producer_machine *self, peer *from, const message *received) {
    if (received->type == MESSAGE_ACCEPT) {
        receive_accept(self, from, received);
    } else if (received->type == MESSAGE_ATTACH) {
        from->engaged = true;
        from->wanted = transport_from_name(received->transport);
        from->held_generation = received->generation;
        if (from->wanted == TRANSPORT_AUTO) {
            send_in_update(self, from,
                           (message){.type = MESSAGE_ROUTE,
                                     .transport = received->transport,
                                     .status = WSYNC_ERR_TRANSPORT,
                                     .reason = span_of_text("the producer's release lacks it")});
        }
    } else if (received->type == MESSAGE_PING) {
        from->engaged = true;
    } else {
        peer_drop(self, from, WSYNC_ERR_PROTOCOL, "it spoke out of turn");
    }
}

static void receive_while_reading(producer_machine *self, peer *from, const message *received) {
    const lane_state *lane = &self->lanes[from->transport];
    if (received->type == MESSAGE_ACK && received->index == from->acked &&
        from->acked < lane->announced) {
        from->acked++;
    } else if (received->type == MESSAGE_PREPARED && lane->done && from->acked == lane->announced) {
        from->phase = PEER_GRANTED;
        send_in_update(self, from, (message){.type = MESSAGE_COMMIT});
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
        (void)message_failure(received, &from->failure);
        from->phase = PEER_FAILED;
        from->answered = true;
        from->wanted = TRANSPORT_AUTO;
    } else if (from->phase == PEER_OFFERED) {
        receive_while_offered(self, from, received);
    } else if (from->phase == PEER_READING) {
        receive_while_reading(self, from, received);
    } else if (received->type == MESSAGE_COMMITTED) {
        from->phase = PEER_COMMITTED;
    }
    (void)producer_machine_tick_update(self, now);
}

peer *producer_machine_asker(producer_machine *self) {
    for (size_t i = 0; i < self->peer_count; i++) {
        if (self->peers[i].wanted != TRANSPORT_AUTO) {
            return &self->peers[i];
        }
    }
    return NULL;
}

void producer_machine_route(producer_machine *self, transport_kind kind, uint64_t generation,
                            span ticket, const wsync_error *refusal, int64_t now) {
    for (size_t i = 0; i < self->peer_count; i++) {
        peer *asker = &self->peers[i];
        if (asker->wanted != kind) {
            continue;
        }
        message answer = {.type = MESSAGE_ROUTE, .transport = span_of_text(transport_name(kind))};
        if (refusal != NULL) {
            answer.status = refusal->status;
            answer.reason = span_of_text(refusal->message);
        } else {
            self->lanes[kind].generation = answer.generation = generation;
            answer.ticket = asker->held_generation == generation ? (span){0} : ticket;
            asker->mapped |= 1U << kind;
        }
        asker->wanted = TRANSPORT_AUTO;
        asker->progress_at = now;
        send_in_update(self, asker, answer);
    }
}

static void start_sending(producer_machine *self, int64_t now) {
    self->phase = PRODUCER_SENDING;
    for (size_t i = 0; i < self->peer_count; i++) {
        peer *late = &self->peers[i];
        if (late->silent && !late->gone &&
            (late->phase == PEER_OFFERED || late->phase == PEER_IDLE)) {
            error_write(&late->failure, WSYNC_ERR_TIMEOUT, "it has been silent for %.1f s",
                        clock_seconds(now - late->heard_at));
            if (late->phase == PEER_OFFERED) {
                dismiss(self, late, PEER_FAILED);
            }
            late->phase = PEER_FAILED;
        } else if (late->phase == PEER_OFFERED) {
            error_write(&late->failure, WSYNC_ERR_TIMEOUT,
                        "it was busy, and did not accept within %.1f s",
                        clock_seconds(now - self->offered_at));
            dismiss(self, late, PEER_BUSY);
        } else if (late->phase == PEER_IDLE && late->gone && !late->left) {
            late->phase = PEER_FAILED;
        }
    }
}

/* Gives the time at which gathering ends unless something happens first. */
static int64_t gather(producer_machine *self, int64_t now) {
    const settings *values = self->values;
    size_t accepted = 0;
    size_t answered = 0;
    size_t undecided = 0;
    int64_t engaged_until = 0;
    for (size_t i = 0; i < self->peer_count; i++) {
        const peer *asked = &self->peers[i];
        accepted += asked->phase == PEER_READING;
        answered += asked->answered;
        if (asked->phase == PEER_OFFERED && !asked->silent) {
            undecided++;
            engaged_until =
                LARGER(engaged_until, asked->engaged ? asked->progress_at + values->timeout : 0);
        }
    }
    if (accepted < values->consumers) {
        self->quorum_at = 0;
    } else if (self->quorum_at == 0) {
        self->quorum_at = now;
    }
    if (answered >= values->consumers && undecided == 0) {
        return now;
    }
    int64_t last = self->offered_at + values->accept_timeout;
    int64_t end = self->quorum_at != 0 ? self->quorum_at + values->accept_grace : last;
    /* One that is already mapping memory is waited for, while it makes progress. */
    return LARGER(SMALLER(end, last), SMALLER(engaged_until, last + values->timeout));
}

static bool owes_answer(const producer_machine *self, const peer *member) {
    if (member->phase != PEER_READING) {
        return member->phase == PEER_GRANTED;
    }
    const lane_state *lane = &self->lanes[member->transport];
    return lane->done || member->acked < lane->announced;
}

int64_t producer_machine_tick_update(producer_machine *self, int64_t now) {
    int64_t timeout = self->values->timeout;
    int64_t next = now + timeout;
    if (self->phase == PRODUCER_GATHERING) {
        next = gather(self, now);
        if (next <= now) {
            start_sending(self, now);
        }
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

bool producer_machine_readers(const producer_machine *self, transport_kind kind, uint64_t *acked) {
    *acked = UINT64_MAX;
    for (size_t i = 0; i < self->peer_count; i++) {
        const peer *reader = &self->peers[i];
        if (reader->phase == PEER_READING && reader->transport == kind) {
            *acked = SMALLER(*acked, reader->acked);
        }
    }
    return *acked != UINT64_MAX;
}

static void send_to_readers(producer_machine *self, transport_kind kind, message sent,
                            int64_t now) {
    for (size_t i = 0; i < self->peer_count; i++) {
        peer *reader = &self->peers[i];
        if (reader->phase == PEER_READING && reader->transport == kind) {
            if (!owes_answer(self, reader)) {
                reader->progress_at = now;
            }
            send_in_update(self, reader, sent);
        }
    }
}

void producer_machine_announce(producer_machine *self, transport_kind kind, uint64_t size,
                               span entries, int64_t now) {
    lane_state *lane = &self->lanes[kind];
    message chunk = {
        .type = MESSAGE_CHUNK, .index = lane->announced, .size = size, .entries = entries};
    send_to_readers(self, kind, chunk, now);
    lane->announced++;
}

void producer_machine_done(producer_machine *self, transport_kind kind, span entries, span digests,
                           int64_t now) {
    lane_state *lane = &self->lanes[kind];
    message done = {
        .type = MESSAGE_DONE, .index = lane->announced, .entries = entries, .digests = digests};
    send_to_readers(self, kind, done, now);
    lane->done = true;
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
    self->phase = PRODUCER_SENDING;
    for (size_t i = 0; i < self->peer_count; i++) {
        peer *member = &self->peers[i];
        if (peer_is_in_update(member)) {
            error_write(&member->failure, WSYNC_ERR_ABORTED, "%s%s",
                        member->phase == PEER_GRANTED ? "its commit was not confirmed: " : "",
                        cause->message);
            dismiss(self, member, PEER_FAILED);
        }
    }
}

void producer_machine_close_update(producer_machine *self) {
    self->phase = PRODUCER_IDLE;
    size_t committed = 0;
    for (size_t i = 0; i < self->peer_count; i++) {
        peer *member = &self->peers[i];
        committed += member->phase == PEER_COMMITTED;
        /* One that is gone needs naming only once. */
        member->left = member->left || (member->gone && member->phase != PEER_IDLE);
        member->phase = PEER_IDLE;
        member->answered = false;
        member->engaged = false;
        member->transport = TRANSPORT_AUTO;
        member->passed_over.message[0] = '\0';
    }
    self->fell_short = committed < self->values->consumers;
}

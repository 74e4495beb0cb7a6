/* Between the offer and the first chunk: who accepts, by which route, and how long to wait. */
#include <inttypes.h>
#include <stdio.h>

#include <weightsync/collective.h>

#include "common/base/log.h"
#include "common/transport/transport.h"
#include "producer/machine/machine.h"

static bool is_awaited(const producer_machine *self, const peer *known) {
    if (self->rules.by_invitation) {
        return known->invitation != INVITATION_NONE;
    }
    if (self->rules.catches_up || self->is_withdrawing) {
        return known->lag.is_invited;
    }
    bool is_listed = self->values->rank <= 0;
    for (size_t i = 0; !is_listed && i < self->rules.consumer_list_count; i++) {
        is_listed = self->rules.consumer_list[i] == known->id;
    }
    return is_listed;
}

void peer_offer(producer_machine *self, peer *to) {
    if (self->phase != PRODUCER_OFFERING || to->phase != PEER_IDLE || to->silent || to->gone ||
        !is_awaited(self, to) || quorum_withholds(self, to)) {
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

/* An attach with no peer info keeps the earlier one. The consumer is only trying a faster transport
 * again, and the sender that it has used must still count it when it admits others. */
static bool keep_peer_info(peer *from, const message *received) {
    if (received->type == MESSAGE_ATTACH && received->peer_info.size == 0) {
        return true;
    }
    return received->peer_info.size <= MAX_PEER_INFO_BYTES &&
           blob_assign(&from->peer_info, received->peer_info);
}

/* `packer_count` if there is none. */
static size_t find_packer(const producer_machine *self, transport_kind kind, uint64_t generation) {
    size_t packer = generation != 0 ? 0 : self->packer_count;
    while (packer < self->packer_count &&
           (self->packers[packer].kind != kind || self->packers[packer].generation != generation)) {
        packer++;
    }
    return packer;
}

/* Such a job works, but far more slowly than its hardware allows, and nothing else would show it.
 */
static void advise_trust(producer_machine *self, const peer *slow) {
    if (!self->has_advised_trust && self->values->rank <= 0) {
        log_write(WSYNC_LOG_WARNING,
                  "consumer %s gets its weights over %s, encrypted and through host memory; if you "
                  "trust the network, set security = trusted-network at both ends, so that they "
                  "go from GPU to GPU at its full speed",
                  slow->name, transport_name(slow->transport));
    }
    self->has_advised_trust = true;
}

static void receive_accept(producer_machine *self, peer *from, const message *accept) {
    transport_kind kind = transport_from_name(accept->transport);
    size_t packer = find_packer(self, kind, accept->generation);
    if (packer == self->packer_count) {
        peer_drop(self, from, WSYNC_ERR_PROTOCOL, "it chose a route that is not on offer");
        return;
    }
    if (!keep_peer_info(from, accept) || accept->sources.size > WSYNC_MAX_RANKS / 8 ||
        !blob_assign(&from->sources, accept->sources)) {
        peer_drop(self, from, WSYNC_ERR_PROTOCOL, "its accept was too large");
        return;
    }
    from->phase = PEER_READING;
    from->accepted_at = from->progress_at;
    from->wanted = TRANSPORT_AUTO;
    from->transport = kind;
    from->packer = packer;
    from->mapped |= 1U << kind;
    from->held[kind] = accept->generation;
    memset(from->granted, 0, sizeof(from->granted));
    from->acked = 0;
    from->wanted_bytes = accept->size;
    from->base = accept->base;
    if (self->offer.delta && accept->why_full.size > 0) {
        (void)snprintf(from->why_full, sizeof(from->why_full), "%.*s",
                       (int)SMALLER(accept->why_full.size, sizeof(from->why_full)),
                       accept->why_full.data);
    }
    if (accept->reason.size > 0) {
        (void)message_failure(accept, &from->passed_over);
    }
    if (from->last != kind) {
        from->last = kind;
        log_write(self->values->rank > 0 ? WSYNC_LOG_DEBUG : WSYNC_LOG_INFO,
                  "consumer %s uses %s%s%s", from->name, transport_name(kind),
                  accept->reason.size > 0 ? "; passed over " : "", from->passed_over.message);
    }
    if (accept->untrusted) {
        advise_trust(self, from);
    }
    replica_admit(self, from);
}

static void receive_attach(producer_machine *self, peer *from, const message *attach) {
    transport_kind kind = transport_from_name(attach->transport);
    from->engaged = true;
    from->wants_writable = attach->writable;
    from->held_generation = attach->generation;
    if (attach->network != 0) {
        from->trust = (trust){attach->named, attach->trusted, attach->network};
    }
    if (!keep_peer_info(from, attach) || !blob_assign(&from->wants, attach->wants)) {
        peer_drop(self, from, WSYNC_ERR_PROTOCOL, "its request was too large");
        return;
    }
    wsync_error refusal = WSYNC_ERROR_INIT;
    refusal.status = kind == TRANSPORT_AUTO ? error_set(&refusal, WSYNC_ERR_TRANSPORT,
                                                        "the producer's release lacks it")
                                            : fallback_check(self, from, kind, &refusal);
    from->wanted = refusal.status == WSYNC_OK ? kind : TRANSPORT_AUTO;
    if (refusal.status != WSYNC_OK) {
        peer_send_in_update(self, from,
                            (message){.type = MESSAGE_ROUTE,
                                      .transport = attach->transport,
                                      .status = refusal.status,
                                      .reason = span_of_text(refusal.message)});
    }
}

void peer_receive_while_offered(producer_machine *self, peer *from, const message *received) {
    if (received->type == MESSAGE_ACCEPT) {
        receive_accept(self, from, received);
    } else if (received->type == MESSAGE_ATTACH) {
        receive_attach(self, from, received);
    } else if (received->type == MESSAGE_WITHDRAWN && self->is_withdrawing) {
        from->phase = PEER_IDLE;
        from->lag.gave_back = true;
        from->lag.is_invited = false;
    } else if (received->type == MESSAGE_PING) {
        /* An invitee that only holds its offer must not outstay the grace that it was given. */
        from->engaged = from->engaged || !self->rules.by_invitation;
    } else {
        peer_drop(self, from, WSYNC_ERR_PROTOCOL, "it spoke out of turn");
    }
}

const peer *producer_machine_asker(const producer_machine *self) {
    for (size_t i = 0; i < self->peer_count; i++) {
        if (self->peers[i].wanted != TRANSPORT_AUTO) {
            return &self->peers[i];
        }
    }
    return NULL;
}

void producer_machine_route(producer_machine *self, uint64_t consumer, uint64_t generation,
                            span ticket, const wsync_error *refusal, int64_t now) {
    FOR_OWN_PEERS(asker, self) {
        transport_kind kind = asker->wanted;
        if (asker->id != consumer || kind == TRANSPORT_AUTO) {
            continue;
        }
        message answer = {.type = MESSAGE_ROUTE, .transport = span_of_text(transport_name(kind))};
        if (refusal != NULL) {
            answer.status = refusal->status;
            answer.reason = span_of_text(refusal->message);
        } else {
            asker->granted[kind] = answer.generation = generation;
            answer.ticket = asker->held_generation == generation ? (span){0} : ticket;
            asker->mapped |= 1U << kind;
        }
        asker->wanted = TRANSPORT_AUTO;
        blob_destroy(&asker->wants);
        asker->progress_at = now;
        peer_send_in_update(self, asker, answer);
    }
}

static bool has_ever_accepted(const peer *sibling) {
    return sibling->transport != TRANSPORT_AUTO && !sibling->gone;
}

/* Gives an outcome to each consumer that has not accepted. */
static void start_sending(producer_machine *self, int64_t now) {
    FOR_OWN_PEERS(late, self) {
        if ((self->rules.catches_up || self->rules.by_invitation) && late->phase == PEER_IDLE) {
            continue;
        }
        if (late->silent && !late->gone &&
            (late->phase == PEER_OFFERED || late->phase == PEER_IDLE)) {
            error_write(&late->failure, WSYNC_ERR_TIMEOUT, "it has been silent for %.1f s",
                        clock_seconds(now - late->heard_at));
            if (late->phase == PEER_OFFERED) {
                peer_dismiss(self, late, PEER_FAILED, true);
            }
            late->phase = PEER_FAILED;
        } else if (late->phase == PEER_OFFERED) {
            error_write(&late->failure, WSYNC_ERR_TIMEOUT,
                        "it was busy, and did not accept within %.1f s",
                        clock_seconds(now - self->offered_at));
            peer_dismiss(self, late, PEER_BUSY, true);
        } else if (late->phase == PEER_READING && !late->answered) {
            error_write(&late->failure, WSYNC_ERR_TIMEOUT,
                        "rank %" PRIu64 " of replica %s did not accept within %.1f s",
                        replica_missing_rank(self, late, has_ever_accepted), late->replica,
                        clock_seconds(now - self->offered_at));
            peer_dismiss(self, late, PEER_BUSY, true);
        } else if (late->phase == PEER_IDLE && late->gone && !late->left) {
            late->phase = PEER_FAILED;
        } else if (late->phase == PEER_IDLE && late->lag.gave_back && !late->gone) {
            error_write(&late->failure, WSYNC_ERR_TIMEOUT,
                        "it was busy for the %.3f s that the offer stood",
                        clock_seconds(self->withdrawn_at - self->offered_at));
            late->phase = PEER_BUSY;
        }
    }
    self->phase = PRODUCER_SENDING;
}

/* A rank above 0 waits for the consumers that have accepted from rank 0. One that has connected
 * again is among the peers twice, so their count alone does not show that all have answered. */
static int64_t consumer_list_deadline(const producer_machine *self, int64_t now) {
    size_t decided = 0;
    bool is_any_undecided = false;
    int64_t since = self->offered_at;
    FOR_PEERS(asked, self) {
        if (asked->phase == PEER_OFFERED) {
            is_any_undecided = true;
            since = LARGER(since, asked->engaged ? asked->progress_at : 0);
        } else {
            decided += asked->phase != PEER_IDLE ||
                       (asked->gone && !asked->left && is_awaited(self, asked));
        }
    }
    return decided >= self->rules.consumer_list_count && !is_any_undecided
               ? now
               : since + self->values->timeout;
}

/* When an offer to all ends, unless something happens first. */
static int64_t quorum_deadline(producer_machine *self, int64_t now) {
    const settings *values = self->values;
    size_t accepted = 0;
    size_t answered = 0;
    size_t undecided = 0;
    int64_t engaged_until = 0;
    FOR_PEERS(asked, self) {
        bool has_committed = asked->phase == PEER_COMMITTED; /* in an earlier round */
        accepted += has_committed || (asked->phase == PEER_READING && asked->answered);
        answered += has_committed || asked->answered;
        if (asked->phase == PEER_OFFERED && !asked->silent) {
            undecided++;
            engaged_until =
                LARGER(engaged_until, asked->engaged ? asked->progress_at + values->timeout : 0);
        }
    }
    if (accepted < self->rules.quorum) {
        self->quorum_at = 0;
    } else if (self->quorum_at == 0) {
        self->quorum_at = now;
    }
    if (answered >= self->rules.quorum && undecided == 0) {
        return now;
    }
    int64_t last = self->wait.deadline;
    int64_t end = self->quorum_at != 0 ? self->quorum_at + values->accept_grace : last;
    /* One that is already mapping memory is waited for, while it makes progress. */
    return LARGER(SMALLER(end, last), SMALLER(engaged_until, last + values->timeout));
}

int64_t producer_machine_tick_offer(producer_machine *self, int64_t now) {
    int64_t review_at = quorum_review(self, now);
    int64_t next = self->values->rank > 0      ? consumer_list_deadline(self, now)
                   : self->rules.by_invitation ? invitation_deadline(self, now)
                   : self->rules.catches_up || self->is_withdrawing ? catch_up_deadline(self, now)
                                                                    : quorum_deadline(self, now);
    if (next <= now) {
        start_sending(self, now);
    }
    return SMALLER(next, review_at);
}

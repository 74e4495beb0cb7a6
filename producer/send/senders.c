#include "producer/send/senders.h"

#include <stdlib.h>

static const sender_ops *ops_of(transport_kind kind) {
    return transport_ops_of(kind)->sender;
}

static void end_sender(senders *self, transport_kind kind, bool may_keep) {
    const sender_ops *ops = ops_of(kind);
    sender *active = self->active[kind];
    if (active == NULL) {
        return;
    }
    event_loop_lock(&self->own->event_loop);
    bool is_kept = may_keep && ops->is_worth_keeping != NULL && ops->is_worth_keeping(active);
    self->active[kind] = is_kept ? active : NULL;
    event_loop_unlock(&self->own->event_loop);
    if (!is_kept) {
        ops->destroy(active);
    }
}

void senders_release(senders *self, unsigned transports) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        if ((transports >> kind & 1) != 0) {
            end_sender(self, kind, true);
        }
    }
}

void senders_close(senders *self) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        end_sender(self, kind, false);
    }
}

void senders_destroy(senders *self) {
    free(self->carried);
    blob_destroy(&self->scratch);
}

static void lose(void *context, uint64_t consumer, const wsync_error *cause) {
    senders *self = context;
    producer_machine_lose(self->machine, consumer, cause);
    event_loop_wake(&self->own->event_loop);
}

/* Room for an item for each peer, or NULL. */
static void *scratch_for_peers(senders *self, size_t item_size) {
    size_t size = (self->machine->peer_count + 1) * item_size;
    return array_reserve(&self->scratch.data, &self->scratch.capacity, size, 1) ? self->scratch.data
                                                                                : NULL;
}

static wsync_status admit(senders *self, transport_kind kind, uint64_t consumer, span peer_info,
                          wsync_error *error) {
    span *admitted = scratch_for_peers(self, sizeof(span));
    if (admitted == NULL) {
        return error_no_memory(error);
    }
    size_t count = 0;
    uint64_t members = 0;
    FOR_PEERS(next, self->machine) {
        bool uses_it = next->phase == PEER_READING ? next->transport == kind
                                                   : next->granted[kind] != 0 || next->last == kind;
        if (next->id != consumer && peer_is_in_update(next) && !next->silent && uses_it) {
            admitted[count++] = blob_span(&next->peer_info);
            members += next->id;
        }
    }
    wsync_status status =
        ops_of(kind)->admit(self->active[kind], peer_info, admitted, count, error);
    if (status != WSYNC_OK) {
        sender_refusal *last = &self->refusals[kind];
        self->changes += last->stands && last->members != members;
        *last = (sender_refusal){true, members};
    }
    return status;
}

static wsync_status make_sender(senders *self, transport_kind kind, wsync_error *error) {
    sender *active = self->active[kind];
    if (active == NULL) {
        TRY(ops_of(kind)->create(&active, (sender_owner){self->own, lose, self}, error));
        event_loop_lock(&self->own->event_loop);
        self->active[kind] = active;
        event_loop_unlock(&self->own->event_loop);
    }
    return WSYNC_OK;
}

wsync_status senders_admit(senders *self, transport_kind kind, uint64_t consumer, span peer_info,
                           wsync_error *error) {
    const sender_ops *ops = ops_of(kind);
    if (ops == NULL) {
        return WSYNC_OK;
    }
    TRY(make_sender(self, kind, error));
    /* A consumer that falls back sends that sender messages before it asks. */
    TRY(make_sender(self, TRANSPORT_FALLBACK, error));
    event_loop_lock(&self->own->event_loop);
    wsync_status status =
        ops->admit != NULL ? admit(self, kind, consumer, peer_info, error) : WSYNC_OK;
    event_loop_unlock(&self->own->event_loop);
    return status;
}

void senders_reconsider(senders *self) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        sender_refusal *last = &self->refusals[kind];
        if (!last->stands) {
            continue;
        }
        uint64_t members = 0;
        FOR_PEERS(next, self->machine) {
            members += !next->gone && !next->silent && next->last == kind ? next->id : 0;
        }
        last->stands = last->members == members;
        self->changes += !last->stands;
    }
}

/* To a sender, the consumers of one sequence get the same bytes. So a packer has two sequences: one
 * for its whole chunks, and one for its deltas. */
static size_t sequence_of(size_t packer, bool gets_deltas) {
    return packer + (gets_deltas ? PRODUCER_MOST_PACKERS : 0);
}

/* A consumer that has fallen back has one of its own. */
static size_t fallback_sequence_of(const peer *reader) {
    return (size_t)2 * PRODUCER_MOST_PACKERS + reader->number;
}

static bool is_carried(const peer *member) {
    return member->phase == PEER_READING && !member->fallback.has_begun;
}

static wsync_status start_sender(senders *self, transport_kind kind, wsync_error *error) {
    const producer_machine *machine = self->machine;
    recipient *recipients = scratch_for_peers(self, sizeof(recipient));
    if (recipients == NULL) {
        return error_no_memory(error);
    }
    size_t count = 0;
    FOR_PEERS(next, machine) {
        if (is_carried(next) && next->transport == kind) {
            recipients[count++] = (recipient){
                next->address, next->id, sequence_of(next->packer, next->gets_deltas),
                blob_span(&next->peer_info), !trust_allows_cleartext(self->trust, next->trust)};
        }
    }
    if (count == 0) {
        return WSYNC_OK;
    }
    self->started |= 1U << kind;
    return ops_of(kind)->start(self->active[kind], machine->epoch, machine->offer.update,
                               recipients, count, error);
}

wsync_status senders_start(senders *self, wsync_error *error) {
    FOR_PEERS(next, self->machine) {
        if (is_carried(next) && self->active[next->transport] != NULL) {
            if (!array_reserve(&self->carried, &self->carried_capacity, self->carried_count + 1,
                               sizeof(uint64_t))) {
                return error_no_memory(error);
            }
            self->carried[self->carried_count++] = next->number;
        }
    }
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        TRY(self->active[kind] != NULL ? start_sender(self, kind, error) : WSYNC_OK);
    }
    return WSYNC_OK;
}

void senders_send(senders *self, transport_kind kind, size_t packer, bool gets_deltas,
                  outgoing_chunk chunk) {
    chunk.sequence = sequence_of(packer, gets_deltas);
    ops_of(kind)->send(self->active[kind], &chunk);
}

wsync_status senders_start_fallback(senders *self, const peer *reader, wsync_error *error) {
    if (self->active[TRANSPORT_FALLBACK] == NULL) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "it was never granted its route");
    }
    recipient added = {.address = reader->address,
                       .consumer = reader->id,
                       .sequence = fallback_sequence_of(reader)};
    return ops_of(TRANSPORT_FALLBACK)
        ->start(self->active[TRANSPORT_FALLBACK], self->machine->epoch, self->machine->offer.update,
                &added, 1, error);
}

void senders_send_fallback(senders *self, const peer *reader, outgoing_chunk chunk) {
    chunk.sequence = fallback_sequence_of(reader);
    ops_of(TRANSPORT_FALLBACK)->send(self->active[TRANSPORT_FALLBACK], &chunk);
}

void senders_review(senders *self) {
    size_t seen = 0;
    size_t kept = 0;
    FOR_PEERS(next, self->machine) {
        if (seen == self->carried_count || self->carried[seen] != next->number) {
            continue;
        }
        seen++;
        const packer_state *state = &self->machine->packers[next->packer];
        bool finished = state->done && next->acked == state->announced;
        if (!finished && is_carried(next)) {
            self->carried[kept++] = next->number;
        } else if ((self->started >> next->transport & 1) != 0) {
            ops_of(next->transport)->drop(self->active[next->transport], next->id, finished);
        }
    }
    self->carried_count = kept;
}

void senders_finish(senders *self) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        if ((self->started >> kind & 1) != 0) {
            ops_of(kind)->finish(self->active[kind]);
        }
    }
    self->started = 0;
}

void senders_receive(senders *self, channel_peer from, const message *received) {
    const producer_machine *machine = self->machine;
    transport_kind kind = transport_from_name(received->transport);
    bool is_current = machine->phase != PRODUCER_IDLE && received->epoch == machine->epoch &&
                      received->update == machine->offer.update;
    if (kind != TRANSPORT_AUTO && self->active[kind] != NULL && is_current &&
        producer_machine_member(machine, received->consumer) != NULL) {
        ops_of(kind)->receive(self->active[kind], from, received);
    }
}

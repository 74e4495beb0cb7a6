#include "producer/send/dispatch.h"

#include <stdlib.h>

#include "producer/send/deltas.h"

static peer *find_member(wsync_producer *self, uint64_t consumer) {
    for (peer *next = self->machine.peers; next < self->machine.peers + self->machine.peer_count;
         next++) {
        if (next->id == consumer && peer_is_in_update(next)) {
            return next;
        }
    }
    return NULL;
}

static void lose(void *context, uint64_t consumer, const wsync_error *cause) {
    wsync_producer *self = context;
    peer *lost = find_member(self, consumer);
    if (lost != NULL) {
        peer_drop(&self->machine, lost, cause->status, "%s", cause->message);
        event_loop_wake(&self->resources.event_loop);
    }
}

/* With the lock held. */
static wsync_status admit(wsync_producer *self, transport_kind kind, uint64_t consumer,
                          span peer_info, wsync_error *error) {
    const producer_machine *machine = &self->machine;
    span *admitted = calloc(machine->peer_count + 1, sizeof(*admitted));
    if (admitted == NULL) {
        return error_no_memory(error);
    }
    size_t count = 0;
    uint64_t members = 0;
    for (const peer *next = machine->peers; next < machine->peers + machine->peer_count; next++) {
        bool uses_it = next->phase == PEER_READING ? next->transport == kind
                                                   : next->granted[kind] != 0 || next->last == kind;
        if (next->id != consumer && peer_is_in_update(next) && !next->silent && uses_it) {
            admitted[count++] = blob_span(&next->peer_info);
            members += next->id;
        }
    }
    wsync_status status = transport_ops_of(kind)->sender->admit(self->senders[kind], peer_info,
                                                                admitted, count, error);
    free(admitted);
    if (status != WSYNC_OK) {
        standing_refusal *last = &self->refusals[kind];
        self->routes += last->stands && last->members != members;
        *last = (standing_refusal){true, members};
    }
    return status;
}

wsync_status dispatch_admit(wsync_producer *self, transport_kind kind, uint64_t consumer,
                            span peer_info, wsync_error *error) {
    const sender_ops *ops = transport_ops_of(kind)->sender;
    if (ops == NULL) {
        return WSYNC_OK;
    }
    sender *active = self->senders[kind];
    if (active == NULL) {
        TRY(ops->create(&active, (sender_owner){&self->resources, lose, self}, error));
    }
    event_loop_lock(&self->resources.event_loop);
    self->senders[kind] = active;
    wsync_status status =
        ops->admit != NULL ? admit(self, kind, consumer, peer_info, error) : WSYNC_OK;
    event_loop_unlock(&self->resources.event_loop);
    return status;
}

static uint64_t sum_members(const producer_machine *machine, transport_kind kind) {
    uint64_t members = 0;
    for (const peer *next = machine->peers; next < machine->peers + machine->peer_count; next++) {
        members += !next->gone && !next->silent && next->last == kind ? next->id : 0;
    }
    return members;
}

void dispatch_reconsider(wsync_producer *self) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        standing_refusal *last = &self->refusals[kind];
        if (last->stands) {
            event_loop_lock(&self->resources.event_loop);
            last->stands = last->members == sum_members(&self->machine, kind);
            event_loop_unlock(&self->resources.event_loop);
            self->routes += !last->stands;
        }
    }
}

void dispatch_dismiss(wsync_producer *self, unsigned transports) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        sender *active = self->senders[kind];
        if (active != NULL && (transports >> kind & 1) != 0) {
            event_loop_lock(&self->resources.event_loop);
            self->senders[kind] = NULL;
            event_loop_unlock(&self->resources.event_loop);
            transport_ops_of(kind)->sender->destroy(active);
        }
    }
}

static wsync_status start_sender(wsync_producer *self, transport_kind kind, wsync_error *error) {
    producer_machine *machine = &self->machine;
    recipient *recipients = calloc(machine->peer_count + 1, sizeof(*recipients));
    if (recipients == NULL) {
        return error_no_memory(error);
    }
    size_t count = 0;
    for (peer *next = machine->peers; next < machine->peers + machine->peer_count; next++) {
        if (next->phase == PEER_READING && next->transport == kind) {
            next->is_carried = true;
            recipients[count++] = (recipient){next->address, next->id,
                                              deltas_sender_lane(next->lane, next->is_patched),
                                              blob_span(&next->peer_info)};
        }
    }
    wsync_status status = WSYNC_OK;
    if (count > 0) {
        self->update.started_senders |= 1U << kind;
        status = transport_ops_of(kind)->sender->start(
            self->senders[kind], machine->epoch, machine->offer.update, recipients, count, error);
    }
    free(recipients);
    return status;
}

wsync_status dispatch_start(wsync_producer *self, wsync_error *error) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        TRY(self->senders[kind] != NULL ? start_sender(self, kind, error) : WSYNC_OK);
    }
    return WSYNC_OK;
}

wsync_status dispatch_chunk(wsync_producer *self, size_t lane_index, uint64_t chunk, uint64_t size,
                            wsync_error *error) {
    (void)error;
    lane *carrier = self->lanes[lane_index];
    const sender_ops *ops = transport_ops_of(carrier->kind)->sender;
    if (ops != NULL) {
        const chunk_ring *ring = carrier->route.ring;
        outgoing_chunk whole = {lane_index,    chunk,
                                &ring->buffer, ring_slot(ring, chunk),
                                size,          ring->chunk_bytes * ring->slots};
        ops->send(self->senders[carrier->kind], &whole);
        if (carrier->delta_base != NULL) {
            outgoing_chunk patch = delta_base_patch(carrier->delta_base, chunk);
            patch = patch.size > 0 ? patch : whole;
            patch.lane = deltas_sender_lane(lane_index, true);
            ops->send(self->senders[carrier->kind], &patch);
        }
    }
    return WSYNC_OK;
}

void dispatch_review(wsync_producer *self) {
    producer_machine *machine = &self->machine;
    for (peer *next = machine->peers; next < machine->peers + machine->peer_count; next++) {
        const lane_state *state = &machine->lanes[next->lane];
        bool finished = state->done && next->acked == state->announced;
        if (next->is_carried && (finished || next->phase != PEER_READING)) {
            next->is_carried = false;
            transport_ops_of(next->transport)
                ->sender->drop(self->senders[next->transport], next->id, finished);
        }
    }
}

void dispatch_finish(wsync_producer *self) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        if ((self->update.started_senders >> kind & 1) != 0) {
            transport_ops_of(kind)->sender->finish(self->senders[kind]);
        }
    }
}

void dispatch_receive(wsync_producer *self, transport_kind kind, channel_peer from,
                      const message *received) {
    const producer_machine *machine = &self->machine;
    bool is_current = machine->phase != PRODUCER_IDLE && received->epoch == machine->epoch &&
                      received->update == machine->offer.update;
    if (kind != TRANSPORT_AUTO && self->senders[kind] != NULL && is_current &&
        find_member(self, received->consumer) != NULL) {
        transport_ops_of(kind)->sender->receive(self->senders[kind], from, received);
    }
}

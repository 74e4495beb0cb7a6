#include "consumer/input/connection.h"

#include <stdlib.h>

#include "common/base/log.h"

connection *connection_create(resources *own, uint64_t consumer, size_t rank, channel_peer socket,
                              const char *endpoint) {
    connection *self = calloc(1, sizeof(*self));
    if (self != NULL) {
        self->resources = own;
        consumer_machine_init(&self->machine, &own->values, consumer, rank, socket,
                              event_loop_outbox(&own->event_loop));
        self->machine.trust = trust_of(&own->values);
        route_set_init(&self->routes, own, &self->machine, endpoint);
    }
    return self;
}

void connection_destroy(connection *self) {
    route_set_destroy(&self->routes);
    consumer_machine_destroy(&self->machine);
    chunk_fences_destroy(&self->fences);
    free(self);
}

void connection_free_memory(connection *self) {
    chunk_fences_destroy(&self->fences);
    route_set_free_own_rings(&self->routes);
}

static const receiver_ops *receiver_of(const connection *self) {
    return route_receiver_ops(self->route);
}

static void stop_receiving(connection *self) {
    if (self->is_receiving) {
        self->is_receiving = false;
        receiver_of(self)->stop(self->route->receiver);
    }
}

void connection_review(connection *self) {
    if (self->machine.phase != CONSUMER_READING || self->machine.fallback == FALLBACK_DUE) {
        stop_receiving(self);
    }
}

transport_kind connection_transport(const connection *self) {
    return self->route->has_fallen_back ? TRANSPORT_FALLBACK : self->routes.chosen;
}

void connection_stop_reading(connection *self) {
    event_loop_lock(&self->resources->event_loop);
    stop_receiving(self);
    route_set_stop_using(&self->routes);
    event_loop_unlock(&self->resources->event_loop);
}

static void expect_chunk(connection *self) {
    consumer_machine *machine = &self->machine;
    const chunk_ring *ring = self->route->ring;
    uint64_t index = self->at.expected++;
    uint64_t size = machine->sizes[index % SETTINGS_MAX_SLOTS];
    if (size > 0 && size <= ring->chunk_bytes && index - machine->acked < ring->slots) {
        uint64_t delta_size = machine->delta_sizes[index % SETTINGS_MAX_SLOTS];
        receiver_of(self)->expect(self->route->receiver, index, delta_size > 0 ? delta_size : size);
        return;
    }
    wsync_error cause = WSYNC_ERROR_INIT;
    error_write(&cause, WSYNC_ERR_PROTOCOL, "the producer's chunks do not fit its ring");
    consumer_machine_fail(machine, &cause);
    connection_review(self);
}

void connection_receive(connection *self, const message *received, int64_t now) {
    consumer_machine *machine = &self->machine;
    if (received->type != MESSAGE_TRANSPORT) {
        consumer_machine_receive(machine, received, now);
        connection_review(self);
        if (self->is_receiving && self->at.expected < machine->announced) {
            expect_chunk(self);
        }
    } else if (self->is_receiving &&
               transport_from_name(received->transport) == connection_transport(self) &&
               received->update == machine->taken.update) {
        receiver_of(self)->receive(self->route->receiver, received);
    }
}

wsync_status connection_choose_route(connection *self, route_needs needs, const manifest *held,
                                     wsync_error *error) {
    TRY(route_set_choose(&self->routes, needs, held, error));
    self->route = &self->routes.open[self->routes.chosen];
    return WSYNC_OK;
}

/* The offer that was taken does not change, so it is read without the lock. */
static wsync_status ask_for_delta(const connection *self, const input_needs *needs,
                                  acceptance *terms, wsync_error *error) {
    const offer *taken = &self->machine.taken;
    if (!taken->delta || !self->route->transport->carries_deltas) {
        return WSYNC_OK;
    }
    if (needs->ask_for_delta == NULL) {
        terms->why_full = "it loads tensors or writes a file, and so keeps no copy to change";
        return WSYNC_OK;
    }
    bool is_same_route =
        self->applied.epoch == taken->epoch && self->applied.generation == self->route->generation;
    TRY(needs->ask_for_delta(needs->context,
                             is_same_route ? NULL : "its last update came by another route",
                             &terms->why_full, error));
    terms->base = terms->why_full == NULL ? self->applied.update : 0;
    return WSYNC_OK;
}

void connection_note_applied(connection *self) {
    const offer *taken = &self->machine.taken;
    self->applied = (applied_update){taken->epoch, taken->update, self->route->generation};
}

wsync_status connection_accept(connection *self, const manifest *payload, const input_needs *needs,
                               acceptance terms, wsync_error *error) {
    route_set *routes = &self->routes;
    consumer_machine *machine = &self->machine;
    TRY(ask_for_delta(self, needs, &terms, error));
    TRY(route_set_write_peer_info(routes, routes->chosen, self->route->receiver, error));
    terms.kind = routes->chosen;
    terms.generation = self->route->generation;
    terms.passed_over = routes->passed_over.message;
    terms.lacks_trust = routes->lacks_trust && transport_has_receiver(routes->chosen);
    terms.peer_info = blob_span(&routes->peer_info);
    event_loop_lock(&self->resources->event_loop);
    self->at = (connection_progress){.payload = payload};
    if (self->route->receiver != NULL && machine->phase == CONSUMER_TAKEN) {
        self->is_receiving = true;
        receiver_of(self)->start(self->route->receiver, machine->taken.epoch,
                                 machine->taken.update);
    }
    consumer_machine_accept(machine, &terms, clock_now());
    connection_review(self);
    event_loop_unlock(&self->resources->event_loop);
    return WSYNC_OK;
}

/* Chunks that have arrived but are not started come again, so the old receiver can go at once. */
wsync_status connection_fall_back(connection *self, wsync_error *error) {
    consumer_machine *machine = &self->machine;
    log_write(WSYNC_LOG_WARNING, "%s has failed, so the rest of this update comes over %s: %s",
              transport_name(self->routes.chosen), transport_name(TRANSPORT_FALLBACK),
              machine->why_fallback.message);
    stop_receiving(self);
    event_loop_unlock(&self->resources->event_loop);
    wsync_error cause = WSYNC_ERROR_INIT;
    wsync_status status = route_set_fall_back(&self->routes, self->at.started, &cause);
    event_loop_lock(&self->resources->event_loop);
    if (status != WSYNC_OK) {
        consumer_machine_fail(machine, &cause);
    }
    TRY(consumer_machine_check(machine, error));
    self->at.expected = self->at.ready = self->at.started;
    self->is_receiving = true;
    receiver_of(self)->start(self->route->receiver, machine->taken.epoch, machine->taken.update);
    consumer_machine_fall_back(machine, self->at.started, clock_now());
    connection_review(self);
    while (self->is_receiving && self->at.expected < machine->announced) {
        expect_chunk(self);
    }
    return WSYNC_OK;
}

static wsync_status note_arrivals(connection *self, int64_t now, wsync_error *error) {
    if (self->route->receiver == NULL) {
        self->at.ready = self->machine.announced;
        return WSYNC_OK;
    }
    wsync_error cause = WSYNC_ERROR_INIT;
    if (!connection_must_fall_back(self) &&
        receiver_of(self)->arrived(self->route->receiver, now, &self->at.ready, &cause) !=
            WSYNC_OK) {
        consumer_machine_lose_transport(&self->machine, &cause, now);
        connection_review(self);
    }
    return consumer_machine_check(&self->machine, error);
}

wsync_status connection_advance(connection *self, int64_t now, wsync_error *error) {
    consumer_machine *machine = &self->machine;
    int64_t timeout = self->resources->values.timeout;
    consumer_machine_note_work(machine, now);
    while (machine->phase == CONSUMER_READING && !connection_is_all_acked(self)) {
        bool passed = false;
        TRY(chunk_fences_passed(&self->fences, machine->acked, &passed, error));
        if (!passed && now - self->at.device_moved_at > timeout) {
            return error_set(error, WSYNC_ERR_TIMEOUT,
                             "%s did not finish the queued work within %g s",
                             device_name(self->resources->gpu).text, clock_seconds(timeout));
        }
        if (!passed) {
            break;
        }
        consumer_machine_ack(machine, now);
        self->at.device_moved_at = now;
    }
    TRY(consumer_machine_check(machine, error));
    return note_arrivals(self, now, error);
}

bool connection_has_chunk(const connection *self) {
    return self->at.ready > self->at.started ||
           (self->machine.done && self->machine.announced == self->at.started);
}

uint64_t connection_chunk_size(const connection *self) {
    /* An empty chunk, which is refused later, must not pass for the end. */
    return self->at.ready > self->at.started
               ? LARGER(self->machine.sizes[self->at.started % SETTINGS_MAX_SLOTS], 1)
               : 0;
}

wsync_status connection_start_chunk(connection *self, uint64_t size, input_chunk *chunk,
                                    wsync_error *error) {
    connection_progress *at = &self->at;
    const chunk_ring *ring = self->route->ring;
    bool follows_short_chunk = at->position != at->started * ring_chunk_bytes(ring);
    if (size != SMALLER(ring_chunk_bytes(ring), at->payload->payload_bytes - at->position) ||
        (size > 0 && follows_short_chunk)) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the producer's chunks do not fit its tensors");
    }
    *chunk = (input_chunk){at->started, {at->position, at->position + size}, .is_end = size == 0};
    if (size > 0 && self->route->receiver != NULL) {
        const receiver_ops *ops = receiver_of(self);
        TRY(ops->collect != NULL ? ops->collect(self->route->receiver, at->started, error)
                                 : WSYNC_OK);
        /* The machine keeps a chunk's sizes until it is acked. */
        chunk->delta = (span){ring_slot(ring, at->started),
                              self->machine.delta_sizes[at->started % SETTINGS_MAX_SLOTS]};
    }
    at->position += size;
    at->started += size > 0;
    at->is_ended = size == 0;
    return WSYNC_OK;
}

wsync_status connection_release_chunk(connection *self, plan_runner *runner, wsync_error *error) {
    /* Only this thread acks, so that is read without the lock. */
    if (connection_is_all_acked(self)) {
        self->at.device_moved_at = clock_now();
    }
    return plan_runner_record_fence(runner, &self->fences, self->at.released++, error);
}

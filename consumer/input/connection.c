#include "consumer/input/connection.h"

#include <stdio.h>
#include <stdlib.h>

connection *connection_create(resources *own, uint64_t consumer, size_t rank,
                              const char *endpoint) {
    connection *self = calloc(1, sizeof(*self));
    if (self != NULL) {
        self->resources = own;
        self->rank = rank;
        consumer_machine_init(&self->machine, &own->values, consumer,
                              event_loop_outbox(&own->event_loop));
        self->machine.producer_rank = rank;
        self->routes =
            (route_set){.resources = own, .machine = &self->machine, .chosen = TRANSPORT_AUTO};
        (void)snprintf(self->routes.endpoint, sizeof(self->routes.endpoint), "%s", endpoint);
    }
    return self;
}

void connection_destroy(connection *self) {
    route_set_destroy(&self->routes);
    consumer_machine_destroy(&self->machine);
    chunk_fences_destroy(&self->marks);
    blob_destroy(&self->wants);
    manifest_destroy(&self->holdings);
    kept_plan_destroy(&self->plan);
    free(self);
}

static void stop_receiving(connection *self) {
    if (!self->is_receiving) {
        return;
    }
    self->is_receiving = false;
    const route *ring = self->at.route;
    ring->transport->receiver->stop(ring->receiver);
    wsync_error cause = WSYNC_ERROR_INIT;
    if (ring->transport->receiver->verdict != NULL &&
        ring->transport->receiver->verdict(ring->receiver, &cause) != WSYNC_OK) {
        route_set_give_up(&self->routes, &cause);
    }
}

void connection_review(connection *self) {
    if (self->machine.phase != CONSUMER_READING) {
        stop_receiving(self);
    }
}

void connection_let_go(connection *self) {
    event_loop_lock(&self->resources->event_loop);
    stop_receiving(self);
    route_set_let_go(&self->routes);
    event_loop_unlock(&self->resources->event_loop);
}

static void expect_chunk(connection *self) {
    consumer_machine *machine = &self->machine;
    const route *ring = self->at.route;
    uint64_t index = self->at.expected++;
    uint64_t size = machine->sizes[index % SETTINGS_MAX_SLOTS];
    if (size > 0 && size <= ring->ring->chunk_bytes && index - machine->acked < ring->ring->slots) {
        uint64_t patch = machine->delta_sizes[index % SETTINGS_MAX_SLOTS];
        ring->transport->receiver->expect(ring->receiver, index, patch > 0 ? patch : size);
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
               transport_from_name(received->transport) == self->routes.chosen &&
               received->update == machine->taken.update) {
        self->at.route->transport->receiver->receive(self->at.route->receiver, received);
    }
}

wsync_status connection_accept(connection *self, uint64_t bytes, span sources, wsync_error *error) {
    route_set *routes = &self->routes;
    route *chosen = self->at.route;
    consumer_machine *machine = &self->machine;
    TRY(route_set_write_peer_info(routes, routes->chosen, chosen->receiver, error));
    acceptance terms = {.kind = routes->chosen,
                        .generation = chosen->generation,
                        .passed_over = routes->passed_over.message,
                        .bytes = bytes,
                        .base = self->claim.base,
                        .why_full = self->claim.why_full,
                        .peer_info = blob_span(&routes->peer_info),
                        .sources = sources};
    event_loop_lock(&self->resources->event_loop);
    if (chosen->receiver != NULL && machine->phase == CONSUMER_TAKEN) {
        self->is_receiving = true;
        chosen->transport->receiver->start(chosen->receiver, machine->taken.epoch,
                                           machine->taken.update);
    }
    consumer_machine_accept(machine, &terms, clock_now());
    connection_review(self);
    event_loop_unlock(&self->resources->event_loop);
    return WSYNC_OK;
}

static wsync_status note_arrivals(connection *self, int64_t now, wsync_error *error) {
    const route *ring = self->at.route;
    if (ring->receiver == NULL) {
        self->at.ready = self->machine.announced;
        return WSYNC_OK;
    }
    wsync_status status =
        ring->transport->receiver->arrived(ring->receiver, now, &self->at.ready, error);
    if (status == WSYNC_ERR_DEVICE) {
        route_set_give_up(&self->routes, error);
    }
    return status;
}

wsync_status connection_tend(connection *self, int64_t now, wsync_error *error) {
    consumer_machine *machine = &self->machine;
    int64_t timeout = self->resources->values.timeout;
    machine->worked_at = now;
    while (machine->phase == CONSUMER_READING && !connection_is_all_acked(self)) {
        bool passed = false;
        TRY(chunk_fences_passed(&self->marks, machine->acked, &passed, error));
        if (!passed && now - self->at.marked_at > timeout) {
            return error_set(error, WSYNC_ERR_TIMEOUT,
                             "%s did not finish the queued work within %g s",
                             device_name(self->resources->gpu).text, clock_seconds(timeout));
        }
        if (!passed) {
            break;
        }
        consumer_machine_ack(machine, now);
        self->at.marked_at = now;
    }
    TRY(consumer_machine_check(machine, error));
    return note_arrivals(self, now, error);
}

bool connection_has_news(const connection *self) {
    return self->at.ready > self->at.started ||
           (self->machine.done && self->machine.announced == self->at.started);
}

wsync_status connection_start_chunk(connection *self, uint64_t size, byte_range *range,
                                    wsync_error *error) {
    connection_progress *at = &self->at;
    const route *ring = at->route;
    bool follows_short_chunk = at->position != at->started * ring_chunk_bytes(ring->ring);
    if (size != SMALLER(ring_chunk_bytes(ring->ring), at->stream->payload_bytes - at->position) ||
        (size > 0 && follows_short_chunk)) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the producer's chunks do not fit its tensors");
    }
    if (size > 0 && ring->receiver != NULL && ring->transport->receiver->collect != NULL) {
        TRY(ring->transport->receiver->collect(ring->receiver, at->started, error));
    }
    *range = (byte_range){at->position, at->position + size};
    at->position += size;
    at->started += size > 0;
    at->is_ended = size == 0;
    return WSYNC_OK;
}

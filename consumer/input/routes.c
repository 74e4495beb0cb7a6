#include "consumer/input/routes.h"

#include <stdio.h>

#include "common/base/identity.h"
#include "common/base/log.h"
#include "common/transport/remedy.h"

void route_set_init(route_set *self, resources *own, consumer_machine *machine,
                    const char *endpoint) {
    *self = (route_set){.resources = own, .machine = machine, .chosen = TRANSPORT_AUTO};
    (void)snprintf(self->endpoint, sizeof(self->endpoint), "%s", endpoint);
}

void route_set_unmap_stale(route_set *self) {
    consumer_machine *machine = self->machine;
    if (self->in_use || self->is_lent || self->closing || !consumer_machine_must_unmap(machine)) {
        return;
    }
    unmap_request request = consumer_machine_take_unmap_request(machine);
    route stale[TRANSPORT_COUNT] = {0};
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        if (transport_maps_tensors(kind) ? request.tensors : request.rings) {
            stale[kind] = self->open[kind];
            self->open[kind] = (route){0};
        }
    }
    self->has_choice = false;
    /* Closing a GPU's mapping may wait for all the work on that GPU. */
    self->closing = true;
    event_loop_unlock(&self->resources->event_loop);
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        if (request.number != 0) {
            route_release(&stale[kind], &self->resources->event_loop);
        } else {
            route_close(&stale[kind]);
        }
    }
    event_loop_lock(&self->resources->event_loop);
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        self->open[kind] = stale[kind].receiver != NULL ? stale[kind] : self->open[kind];
    }
    self->closing = false;
    consumer_machine_unmapped(machine, request);
}

/* With the lock held. */
static wsync_status start_using(route_set *self, wsync_error *error) {
    const consumer_machine *machine = self->machine;
    int64_t timeout = self->resources->values.timeout;
    int64_t deadline = clock_now() + timeout;
    while (self->closing || consumer_machine_must_unmap(machine)) {
        if (clock_now() > deadline) {
            return error_set(error, WSYNC_ERR_TIMEOUT,
                             "the producer's earlier memory could not be unmapped within %g s",
                             clock_seconds(timeout));
        }
        if (self->closing) {
            TRY(event_loop_wait(&self->resources->event_loop, MILLISECOND, error));
        }
        route_set_unmap_stale(self);
    }
    self->in_use = true;
    return WSYNC_OK;
}

wsync_status route_set_start_using(route_set *self, wsync_error *error) {
    event_loop_lock(&self->resources->event_loop);
    wsync_status status = start_using(self, error);
    event_loop_unlock(&self->resources->event_loop);
    return status;
}

wsync_status route_set_write_peer_info(route_set *self, transport_kind kind, receiver *opened,
                                       wsync_error *error) {
    const receiver_ops *ops = transport_ops_of(kind)->receiver;
    self->peer_info.size = 0;
    return ops != NULL && ops->peer_info != NULL
               ? ops->peer_info(opened, self->resources, &self->peer_info, error)
               : WSYNC_OK;
}

static receiver_owner owner_of(const route_set *self) {
    return (receiver_owner){.resources = self->resources,
                            .socket = self->machine->socket,
                            .endpoint = self->endpoint,
                            .consumer = self->machine->id,
                            .producers = LARGER(self->needs.producers, 1)};
}

wsync_status route_set_fall_back(route_set *self, uint64_t first, wsync_error *error) {
    self->has_choice = false;
    return route_fall_back(&self->open[self->chosen], owner_of(self), first, error);
}

void route_set_stop_using(route_set *self) {
    self->in_use = false;
    route_set_unmap_stale(self);
}

void route_set_lend(route_set *self, bool is_lent) {
    self->is_lent = is_lent;
    route_set_unmap_stale(self);
}

void route_set_free_own_rings(route_set *self) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        route own = {0};
        event_loop_lock(&self->resources->event_loop);
        if (self->open[kind].receiver != NULL) {
            own = self->open[kind];
            self->open[kind] = (route){0};
            self->has_choice = false;
        }
        event_loop_unlock(&self->resources->event_loop);
        route_release(&own, &self->resources->event_loop);
        event_loop_lock(&self->resources->event_loop);
        self->open[kind] = own.receiver != NULL ? own : self->open[kind];
        event_loop_unlock(&self->resources->event_loop);
    }
}

/* What came of trying one transport. A refusal lets the next be tried; a failure ends the
 * update. */
typedef struct attempt {
    transport_kind kind;
    uint64_t generation;
    wsync_error refusal;
} attempt;

static bool needs_writable_ring(const route_set *self, transport_kind kind) {
    return transport_ops_of(kind)->has_ring_of_pages &&
           self->writable_epoch == self->machine->taken.epoch;
}

/* With the lock held. */
static wsync_status ask_producer(route_set *self, attempt *trial, wsync_error *error) {
    consumer_machine *machine = self->machine;
    consumer_machine_attach(machine, trial->kind, self->open[trial->kind].generation,
                            needs_writable_ring(self, trial->kind),
                            !transport_maps_tensors(trial->kind) ? self->needs.wants : (span){0},
                            blob_span(&self->peer_info), clock_now());
    for (;;) {
        TRY(consumer_machine_check(machine, error));
        if (!machine->answer.awaited) {
            break;
        }
        TRY(event_loop_wait(&self->resources->event_loop, WAITER_INTERVAL, error));
    }
    trial->generation = machine->answer.generation;
    if (trial->generation == 0) {
        trial->refusal = machine->answer.refusal;
    }
    consumer_machine_take_ticket(machine, &self->ticket);
    return WSYNC_OK;
}

static wsync_status check_fit(const route_set *self, transport_kind kind, wsync_error *refusal) {
    const transport_ops *ops = transport_ops_of(kind);
    if (ops->receiver == NULL && self->machine->taken.host != identity_of_host()) {
        return error_set(refusal, WSYNC_ERR_TRANSPORT, "the producer is on another host");
    }
    /* Ahead of check_trust, whose advice would otherwise lower security for no gain. */
    TRY(ops->check_possible != NULL ? ops->check_possible(&self->resources->values, refusal)
                                    : WSYNC_OK);
    if (!ops->needs_gpus) {
        return WSYNC_OK;
    }
    if (self->resources->values.device == WSYNC_CPU) {
        return error_set(refusal, WSYNC_ERR_TRANSPORT, "the consumer's device is cpu");
    }
    if (!self->machine->taken.has_gpu) {
        return error_set(refusal, WSYNC_ERR_TRANSPORT, "the producer uses no GPU");
    }
    if (transport_maps_tensors(kind) && self->needs.against_mapping != NULL) {
        return error_set(refusal, WSYNC_ERR_TRANSPORT, "%s", self->needs.against_mapping);
    }
    return self->resources->gpu != WSYNC_CPU
               ? WSYNC_OK
               : error_set(refusal, WSYNC_ERR_TRANSPORT, "the consumer uses no GPU");
}

/* It assumes the best of what the offer does not tell, since the producer checks again. */
static wsync_status check_trust(const route_set *self, transport_kind kind, wsync_error *refusal) {
    const offer *taken = &self->machine->taken;
    trust own = self->machine->trust;
    trust producer = {.names_transport = taken->transport != TRANSPORT_AUTO,
                      .trusts_network = true,
                      .network = taken->host == identity_of_host() ? own.network : 0};
    return transport_check_trust(kind, producer, own, refusal);
}

static wsync_status open_route(route_set *self, attempt *trial, const manifest *tensors) {
    return route_open(&self->open[trial->kind], trial->kind, trial->generation,
                      blob_span(&self->ticket), tensors, owner_of(self), &trial->refusal);
}

static wsync_status map(route_set *self, attempt *trial, const manifest *tensors) {
    route *mapped = &self->open[trial->kind];
    if (mapped->generation != trial->generation) {
        route_release(mapped, &self->resources->event_loop);
        self->changes++;
        device_trace_begin("weightsync map");
        wsync_status status = open_route(self, trial, tensors);
        device_trace_end();
        TRY(status);
    }
    if (mapped->mapping != NULL && mapped->transport->mapping->casts(mapped->mapping) &&
        self->needs.against_casts != NULL) {
        return error_set(&trial->refusal, WSYNC_ERR_TRANSPORT, "%s", self->needs.against_casts);
    }
    return WSYNC_OK;
}

static wsync_status ask_and_map(route_set *self, attempt *trial, const manifest *tensors,
                                wsync_error *error) {
    event_loop_lock(&self->resources->event_loop);
    wsync_status status = ask_producer(self, trial, error);
    event_loop_unlock(&self->resources->event_loop);
    TRY(status);
    return trial->generation != 0 && map(self, trial, tensors) == WSYNC_ERR_CANCELLED
               ? error_copy(error, &trial->refusal)
               : WSYNC_OK;
}

static wsync_status try_transport(route_set *self, attempt *trial, const manifest *tensors,
                                  wsync_error *error) {
    if (check_fit(self, trial->kind, &trial->refusal) != WSYNC_OK ||
        check_trust(self, trial->kind, &trial->refusal) != WSYNC_OK ||
        route_set_write_peer_info(self, trial->kind, NULL, &trial->refusal) != WSYNC_OK) {
        return WSYNC_OK;
    }
    TRY(ask_and_map(self, trial, tensors, error));
    if (trial->generation == 0 || trial->refusal.status == WSYNC_OK ||
        !transport_ops_of(trial->kind)->has_ring_of_pages ||
        needs_writable_ring(self, trial->kind)) {
        return WSYNC_OK;
    }
    /* A cudaIpc handle also opens in another network namespace, and for another user. */
    log_write(WSYNC_LOG_DEBUG, "asking for a writable ring: %s", trial->refusal.message);
    self->writable_epoch = self->machine->taken.epoch;
    trial->refusal = (wsync_error)WSYNC_ERROR_INIT;
    return ask_and_map(self, trial, tensors, error);
}

/* Sets *forced to the only transport that both sides allow, or to TRANSPORT_AUTO. */
static wsync_status find_forced(route_set *self, transport_kind *forced, wsync_error *error) {
    const offer *taken = &self->machine->taken;
    resources *own = self->resources;
    *forced = own->values.transport != TRANSPORT_AUTO ? own->values.transport : taken->transport;
    if (taken->transport != TRANSPORT_AUTO && taken->transport != *forced) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "the consumer's transport is %s, but the producer's is %s; name the same "
                         "on both sides, or leave one at auto",
                         transport_name(*forced), transport_name(taken->transport));
    }
    if (*forced == TRANSPORT_AUTO || !transport_ops_of(*forced)->needs_gpus ||
        own->gpu != WSYNC_CPU || own->values.device == WSYNC_CPU || !taken->has_gpu) {
        return WSYNC_OK;
    }
    if (!transport_ops_of(*forced)->needs_own_gpu &&
        resources_claim_gpu_by_uuid(own, &taken->gpu)) {
        return WSYNC_OK;
    }
    wsync_error cause = WSYNC_ERROR_INIT;
    if (resources_claim_current_gpu(own, &cause) != WSYNC_OK) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "the transport %s needs a GPU: %s" TRANSPORT_REMEDY,
                         transport_name(*forced), cause.message);
    }
    return WSYNC_OK;
}

static wsync_status negotiate(route_set *self, transport_kind forced, const manifest *tensors,
                              wsync_error *error) {
    wsync_error *passed = &self->passed_over;
    *passed = (wsync_error)WSYNC_ERROR_INIT;
    self->lacks_trust = false;
    self->timed_out = self->needs.timed_out;
    transport_kind order[TRANSPORT_COUNT];
    transport_order(self->needs.prefers_reading, order);
    for (size_t turn = 0; turn < TRANSPORT_COUNT; turn++) {
        transport_kind kind = order[turn];
        if (forced != TRANSPORT_AUTO && kind != forced) {
            continue;
        }
        attempt trial = {.kind = kind, .refusal = WSYNC_ERROR_INIT};
        if (forced == TRANSPORT_AUTO && (self->needs.timed_out >> kind & 1) != 0) {
            error_write(&trial.refusal, WSYNC_ERR_TIMEOUT, "it timed out with an earlier rank");
        } else {
            TRY(try_transport(self, &trial, tensors, error));
        }
        self->timed_out |= (unsigned)(trial.refusal.status == WSYNC_ERR_TIMEOUT) << kind;
        if (trial.refusal.status == WSYNC_OK) {
            if (kind != self->chosen) {
                self->changes++;
                log_write(self->machine->producer_rank == 0 ? WSYNC_LOG_INFO : WSYNC_LOG_DEBUG,
                          "receiving over %s%s%s", transport_name(kind),
                          passed->message[0] != '\0' ? "; passed over " : "", passed->message);
            }
            self->chosen = kind;
            return WSYNC_OK;
        }
        self->lacks_trust |=
            trial.refusal.status == WSYNC_ERR_AUTH && transport_ops_of(kind)->needs_gpus;
        error_write(passed, WSYNC_ERR_TRANSPORT, "%s%s%s: %s", passed->message,
                    passed->message[0] != '\0' ? "; " : "", transport_name(kind),
                    trial.refusal.message);
    }
    return error_set(error, WSYNC_ERR_TRANSPORT,
                     forced == TRANSPORT_AUTO
                         ? "no transport works: %s; run `weightsync doctor` on both hosts"
                         : "cannot use %s" TRANSPORT_REMEDY,
                     passed->message);
}

wsync_status route_set_choose(route_set *self, route_needs needs, const manifest *tensors,
                              wsync_error *error) {
    event_loop_lock(&self->resources->event_loop);
    wsync_status status = start_using(self, error);
    status = status == WSYNC_OK ? consumer_machine_check(self->machine, error) : status;
    event_loop_unlock(&self->resources->event_loop);
    TRY(status);
    transport_kind forced = TRANSPORT_AUTO;
    TRY(find_forced(self, &forced, error));
    uint64_t offered = self->machine->taken.routes;
    if (self->has_choice && self->offered_routes == offered && self->gpu == self->resources->gpu &&
        self->needs.against_mapping == needs.against_mapping &&
        self->needs.against_casts == needs.against_casts && self->needs.plan == needs.plan &&
        self->needs.prefers_reading == needs.prefers_reading) {
        return WSYNC_OK;
    }
    if (self->chosen != TRANSPORT_AUTO && self->open[self->chosen].has_fallen_back) {
        route_close(&self->open[self->chosen]);
    }
    self->offered_routes = offered;
    self->gpu = self->resources->gpu;
    self->needs = needs;
    status = negotiate(self, forced, tensors, error);
    self->has_choice = status == WSYNC_OK;
    return status;
}

void route_set_destroy(route_set *self) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        route_close(&self->open[kind]);
    }
    blob_destroy(&self->ticket);
    blob_destroy(&self->peer_info);
}

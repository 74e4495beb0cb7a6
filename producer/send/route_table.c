#include "producer/send/route_table.h"

#include <stdlib.h>

#include "common/transport/remedy.h"
#include "producer/send/quantizer.h"

enum {
    TENSORS_CHECKED_FOR_SLEEP = 16
};

void route_table_init(route_table *self, resources *own, producer_machine *machine) {
    self->own = self->senders.own = self->lease.own = own;
    self->machine = self->senders.machine = self->lease.machine = machine;
    self->senders.trust = trust_of(&own->values);
}

void route_table_destroy(route_table *self) {
    for (size_t i = 0; i < self->count; i++) {
        packer_release(self->packers[i]);
        free(self->packers[i]);
    }
    senders_destroy(&self->senders);
}

wsync_status route_table_claim_gpu(resources *own, wsync_error *error) {
    transport_kind forced = own->values.transport;
    if (forced == TRANSPORT_AUTO || !transport_ops_of(forced)->needs_gpus ||
        transport_maps_tensors(forced) || own->values.device == WSYNC_CPU) {
        return WSYNC_OK;
    }
    wsync_error cause = WSYNC_ERROR_INIT;
    wsync_status status = resources_claim_current_gpu(own, &cause);
    return status == WSYNC_OK
               ? WSYNC_OK
               : error_set(error, status, "the transport %s needs a GPU: %s" TRANSPORT_REMEDY,
                           transport_name(forced), cause.message);
}

/* ---- Before and after a publish ---- */

/* With the lock held, which it lets go of meanwhile. A ring for the whole payload that has ever
 * been read is kept, since the next consumer to come can use it. */
static void free_if_unused(route_table *self, packer *known) {
    if (known->route.ring == NULL || (known->wants.size == 0 && known->was_read) ||
        producer_machine_holds(self->machine, known->kind, known->route.generation)) {
        return;
    }
    /* Make consumers choose their routes again only if this ring was ever read. Otherwise one that
     * tried it and chose another would ask for it again, and it would be made anew every update. */
    self->changes += known->was_read;
    event_loop_unlock(&self->own->event_loop);
    packer_release(known);
    event_loop_lock(&self->own->event_loop);
}

static bool is_on_offer(const route_table *self, const packer *known) {
    return known->wants.size > 0 ? known->manifest_id == self->cut_manifest
                                 : known->route.mapping == NULL || self->offers_mapping;
}

void route_table_prepare(route_table *self, const tensor_list *list, bool cuts) {
    bool offers_mapping = list == self->mappable;
    uint64_t cut_manifest = cuts ? list->manifest_id : 0;
    self->changes += offers_mapping != self->offers_mapping || cut_manifest != self->cut_manifest ||
                     self->gpu != self->own->gpu;
    self->list = list;
    self->offers_mapping = offers_mapping;
    self->cut_manifest = cut_manifest;
    self->gpu = self->own->gpu;
    event_loop_lock(&self->own->event_loop);
    for (size_t i = 0; i < self->count; i++) {
        packer *known = self->packers[i];
        free_if_unused(self, known);
        producer_machine_set_packer(self->machine, i, known->kind,
                                    is_on_offer(self, known) ? known->route.generation : 0);
    }
    senders_reconsider(&self->senders);
    event_loop_unlock(&self->own->event_loop);
}

/* There is at most one, and NULL stands for none. */
static packer *mapping_packer(const route_table *self) {
    for (size_t i = 0; i < self->count; i++) {
        if (self->packers[i]->route.mapping != NULL) {
            return self->packers[i];
        }
    }
    return NULL;
}

void route_table_end_publish(route_table *self) {
    event_loop_lock(&self->own->event_loop);
    for (size_t i = 0; i < self->count; i++) {
        if (!self->packers[i]->was_read) {
            free_if_unused(self, self->packers[i]);
        }
    }
    event_loop_unlock(&self->own->event_loop);
    const packer *mapped = mapping_packer(self);
    if (mapped != NULL && self->is_callers && self->offers_mapping) {
        mapping_lease_end_publish(
            &self->lease, mapped->route.transport->mapping->has_pages(mapped->route.mapping));
    }
}

/* ---- Granting ---- */

static wsync_status check_transport(const route_table *self, transport_kind kind,
                                    wsync_error *error) {
    const settings *values = &self->own->values;
    if (values->transport != TRANSPORT_AUTO && values->transport != kind) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "the producer's transport is %s",
                         transport_name(values->transport));
    }
    if (transport_ops_of(kind)->needs_gpus &&
        (values->device == WSYNC_CPU || self->own->gpu == WSYNC_CPU)) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "%s",
                         values->device == WSYNC_CPU ? "the producer's device is cpu"
                                                     : "the producer uses no GPU");
    }
    if (!transport_maps_tensors(kind)) {
        return WSYNC_OK;
    }
    return self->offers_mapping
               ? quantizer_check_mappable(self->list, error)
               : error_set(error, WSYNC_ERR_TRANSPORT, "the producer's tensors are not registered");
}

static wsync_status add_packer(route_table *self, wsync_error *error) {
    if (self->count == PRODUCER_MOST_PACKERS) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "consumers want more than %d different sets of pieces",
                         PRODUCER_MOST_PACKERS);
    }
    packer *added = calloc(1, sizeof(*added));
    if (added == NULL) {
        return error_no_memory(error);
    }
    resources *own = self->own;
    plan_runner_init(&added->runner, true, &own->values, &own->event_loop.waiter, own->pool);
    self->packers[self->count++] = added;
    return WSYNC_OK;
}

/* Finds the packer that serves these wants by this transport, or makes one and its route. */
static wsync_status find_packer(route_table *self, transport_kind kind, span wants,
                                bool is_writable, size_t *index, wsync_error *error) {
    if (wants.size > 0 && self->cut_manifest == 0) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "this update cannot be cut into pieces");
    }
    size_t vacant = self->count;
    for (*index = 0; *index < self->count; ++*index) {
        const packer *known = self->packers[*index];
        if (known->route.generation == 0) {
            vacant = *index;
        } else if (known->kind == kind && known->is_writable == is_writable &&
                   is_on_offer(self, known) && span_equals(blob_span(&known->wants), wants)) {
            return WSYNC_OK;
        }
    }
    TRY(vacant == self->count ? add_packer(self, error) : WSYNC_OK);
    *index = vacant;
    packer *made = self->packers[vacant];
    TRY(packer_assign(made, kind, self->list, wants, error));
    made->is_writable = is_writable;
    route_request request = {.values = &self->own->values,
                             .gpu = self->own->gpu,
                             .sent = &self->list->sent,
                             .held = self->list->views,
                             .pieces = wants.size > 0 ? &made->pieces.pieces : NULL,
                             .sender = self->senders.active[kind],
                             .is_writable = is_writable};
    if (transport_maps_tensors(kind) && self->is_callers) {
        mapping_lease_start(&self->lease);
        request.on_freed = (freed_callback){mapping_lease_recall, &self->lease};
    }
    made->ticket.size = 0;
    wsync_status status =
        route_serve(&made->route, kind, ++self->last_generation, &request, &made->ticket, error);
    /* There may be memory next time, so the consumer should ask again then. */
    self->changes += status == WSYNC_ERR_OUT_OF_MEMORY;
    return status;
}

void route_table_serve(route_table *self, const peer *asker) {
    /* The peer may move or change once the lock is let go. */
    uint64_t consumer = asker->id;
    transport_kind kind = asker->wanted;
    trust consumers_trust = asker->trust;
    bool is_writable = asker->wants_writable && transport_ops_of(kind)->has_ring_of_pages;
    blob wants = {0};
    blob peer_info = {0};
    wsync_error refusal = WSYNC_ERROR_INIT;
    bool is_copied =
        (transport_maps_tensors(kind) || blob_assign(&wants, blob_span(&asker->wants))) &&
        blob_assign(&peer_info, blob_span(&asker->peer_info));
    event_loop_unlock(&self->own->event_loop);
    device_trace_begin("weightsync serve");
    size_t index = 0;
    bool is_granted =
        (is_copied ? check_transport(self, kind, &refusal) : error_no_memory(&refusal)) ==
            WSYNC_OK &&
        transport_check_trust(kind, self->senders.trust, consumers_trust, &refusal) == WSYNC_OK &&
        senders_admit(&self->senders, kind, consumer, blob_span(&peer_info), &refusal) ==
            WSYNC_OK &&
        find_packer(self, kind, blob_span(&wants), is_writable, &index, &refusal) == WSYNC_OK;
    device_trace_end();
    blob_destroy(&wants);
    blob_destroy(&peer_info);
    event_loop_lock(&self->own->event_loop);
    if (!is_granted) {
        producer_machine_route(self->machine, consumer, 0, (span){0}, &refusal, clock_now());
        return;
    }
    const packer *served = self->packers[index];
    producer_machine_set_packer(self->machine, index, kind, served->route.generation);
    producer_machine_route(self->machine, consumer, served->route.generation,
                           blob_span(&served->ticket), NULL, clock_now());
}

/* ---- Freeing ---- */

/* With the lock held. */
static wsync_status await_unmapping(route_table *self, int64_t wait_limit, wsync_error *error) {
    int64_t deadline = clock_now() + wait_limit;
    for (const peer *late; (late = producer_machine_still_mapped(self->machine)) != NULL;) {
        int64_t left = deadline - clock_now();
        if (left <= 0) {
            return error_set(error, WSYNC_ERR_TIMEOUT,
                             "consumer %s has not unmapped the producer's memory within %g s",
                             late->name, clock_seconds(wait_limit));
        }
        TRY(event_loop_wait(&self->own->event_loop, left, error));
    }
    return WSYNC_OK;
}

wsync_status route_table_detach(route_table *self, unsigned transports, int64_t wait_limit,
                                wsync_error *error) {
    event_loop_lock(&self->own->event_loop);
    /* A consumer whose goodbye is still unread would otherwise be taken for dead. */
    event_loop_deliver(&self->own->event_loop);
    producer_machine_detach(self->machine, transports);
    wsync_status status = await_unmapping(self, wait_limit, error);
    producer_machine_detach(self->machine, 0);
    event_loop_unlock(&self->own->event_loop);
    self->changes++;
    TRY(status);
    senders_release(&self->senders, transports);
    for (size_t i = 0; i < self->count; i++) {
        if ((transports >> self->packers[i]->kind & 1) != 0) {
            packer_release(self->packers[i]);
        }
    }
    return WSYNC_OK;
}

wsync_status route_table_unmap(route_table *self, const tensor_list *list, wsync_error *error) {
    if (list != self->mappable || list == NULL) {
        return WSYNC_OK;
    }
    TRY(route_table_detach(self, transports_where(transport_maps_tensors),
                           self->own->values.timeout, error));
    mapping_lease_start(&self->lease);
    return WSYNC_OK;
}

wsync_status route_table_map(route_table *self, const tensor_list *list, bool is_callers,
                             wsync_error *error) {
    if (self->mappable != list) {
        TRY(route_table_unmap(self, self->mappable, error));
        self->mappable = list;
        self->is_callers = is_callers;
    }
    return WSYNC_OK;
}

void route_table_close_mapping(route_table *self) {
    packer *mapped = mapping_packer(self);
    if (mapped != NULL) {
        packer_release(mapped);
        self->changes++;
    }
}

/* The memory is gone already, and no consumer can accept by a closed route. So one that is slow to
 * unmap need not hold up the others. */
static void abandon_mapping(route_table *self) {
    mapping_lease_recall(&self->lease);
    route_table_close_mapping(self);
}

static bool has_intact_mapping(const route_table *self) {
    const packer *mapped = mapping_packer(self);
    bool moved = true;
    return mapped != NULL &&
           mapped->route.transport->mapping->check(mapped->route.mapping, &(view_list){0}, &moved,
                                                   NULL) == WSYNC_OK &&
           !moved;
}

wsync_status route_table_replace(route_table *self, const tensor_list *list, wsync_error *error) {
    if (list != self->mappable || has_intact_mapping(self)) {
        return route_table_unmap(self, list, error);
    }
    abandon_mapping(self);
    /* A consumer that could not map the old tensors may be able to map the new. */
    self->changes++;
    return WSYNC_OK;
}

/* A copy from memory that an allocator has put to sleep would end the caller's CUDA context. A
 * sleep takes all the tensors, so a few of them show it. */
static wsync_status check_awake(const view_list *registered, wsync_error *error) {
    size_t count = registered->described.count;
    for (size_t i = 0; i < count; i += count / TENSORS_CHECKED_FOR_SLEEP + 1) {
        const wsync_view *view = &registered->views[i];
        device_allocation found;
        wsync_error cause = WSYNC_ERROR_INIT;
        if (view->device != WSYNC_CPU && registered->described.entries[i].bytes > 0 &&
            device_gpus()->find_allocation(view->device, view->data, &found, &cause) ==
                WSYNC_ERR_INVALID) {
            return error_set(error, WSYNC_ERR_INVALID,
                             "the memory of registered tensor %s is gone (%s); bring it back, or "
                             "register the tensors that replace it",
                             view->name, cause.message);
        }
    }
    return WSYNC_OK;
}

wsync_status route_table_check_mapping(route_table *self, wsync_error *error) {
    const packer *mapped = mapping_packer(self);
    if (mapped == NULL) {
        return check_awake(&self->mappable->given, error);
    }
    bool moved = false;
    TRY(mapped->route.transport->mapping->check(mapped->route.mapping, &self->mappable->given,
                                                &moved, error));
    if (moved) {
        abandon_mapping(self);
    }
    return WSYNC_OK;
}

/* A producer between updates: its life, its lists of tensors and the memory that it shares. */
#include "producer/producer.h"

#include <stdlib.h>

#include "common/base/identity.h"
#include "common/base/log.h"
#include "producer/ranks/rank_update.h"
#include "producer/reader.h"
#include "producer/send/dispatch.h"
#include "producer/send/lanes.h"
#include "producer/send/sending.h"
#include "producer/snapshot/background.h"

#define DIRECT_LANE transports_where(transport_maps_tensors)
#define ALL_LANES ((1U << TRANSPORT_COUNT) - 1)
#define CLOSING_PATIENCE (2 * SECOND)

static void on_message(void *context, channel_peer from, const message *received, int64_t now) {
    wsync_producer *self = context;
    if (received->type == MESSAGE_TRANSPORT) {
        dispatch_receive(self, transport_from_name(received->transport), from, received);
    } else if (received->type == MESSAGE_LOCATE) {
        rank_group_receive(self->rank_group, from, received);
    } else {
        producer_machine_receive(&self->machine, from, received, now);
    }
}

static int64_t on_tick(void *context, int64_t now) {
    wsync_producer *self = context;
    int64_t next = producer_machine_tick(&self->machine, now);
    dispatch_review(self);
    /* The publishing thread is in the caller's `before_offer`. */
    if (self->machine.is_inviting) {
        rank_group_keep_waiting(self->rank_group);
    }
    return next;
}

static wsync_status start(wsync_producer *self, const wsync_settings *chosen, wsync_error *error) {
    resources *own = &self->resources;
    TRY(resources_init(own, chosen, error));
    self->mappable = &self->registered;
    self->narrowing.dtype = own->values.dtype;
    TRY(name_filter_add_list(&self->narrowing.spared, own->values.keep_dtype, error));
    TRY(name_filter_add_list(&self->narrowing.quantized, own->values.fp8, error));
    self->narrowing.tables = &self->quantizer.tables;
    plan_runner_init(&self->quantizer.plan_runner, true, &own->values, &own->event_loop.waiter,
                     own->pool);
    plan_runner_init(&self->copies.plan_runner, true, &own->values, &own->event_loop.waiter,
                     own->pool);
    TRY(lanes_create(self, error));
    TRY(rank_group_create(&self->rank_group, own, error));
    producer_machine_init(&self->machine, &own->values, identity_random(),
                          event_loop_outbox(&own->event_loop));
    channel *listener = NULL;
    settings listening = own->values;
    TRY(rank_group_own_endpoint(&own->values, listening.endpoint, error));
    TRY(channel_listen(&listening, "sync", &listener, error));
    event_loop_hooks hooks = {.receive = on_message, .tick = on_tick, .context = self};
    return event_loop_start(&own->event_loop, listener, &own->values, hooks, error);
}

static void destroy(wsync_producer *self) {
    dispatch_dismiss(self, ALL_LANES);
    rank_group_destroy(self->rank_group);
    resources_destroy(&self->resources);
    lanes_destroy(self);
    quantizer_release(&self->quantizer);
    copies_release(&self->copies);
    rank_update_destroy(&self->rank_update);
    changes_destroy(&self->changes);
    producer_machine_destroy(&self->machine);
    name_filter_destroy(&self->narrowing.spared);
    name_filter_destroy(&self->narrowing.quantized);
    source_destroy(&self->registered);
    source_destroy(&self->transient);
    background_destroy(self);
    manifest_destroy(&self->added);
    blob_destroy(&self->added_entries);
    free(self);
}

wsync_status wsync_producer_open(const wsync_settings *chosen, wsync_producer **producer,
                                 wsync_error *error) {
    *producer = NULL;
    wsync_producer *self = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    wsync_status status = start(self, chosen, error);
    if (status != WSYNC_OK) {
        destroy(self);
        return status;
    }
    *producer = self;
    return WSYNC_OK;
}

void wsync_producer_close(wsync_producer *producer) {
    if (producer == NULL || resources_is_inherited(&producer->resources)) {
        return;
    }
    event_loop *loop = &producer->resources.event_loop;
    wsync_producer_abort(producer, "the producer was closed");
    background_end(producer);
    /* The caller may be closing because of a cancel, and is about to free what consumers map. */
    waiter_init(&loop->waiter, NULL, NULL);
    wsync_error error = WSYNC_ERROR_INIT;
    int64_t patience = SMALLER(producer->resources.values.timeout, CLOSING_PATIENCE);
    if (producer_detach(producer, ALL_LANES, patience, &error) != WSYNC_OK) {
        log_write(WSYNC_LOG_WARNING, "closing although %s", error.message);
    }
    event_loop_stop(loop);
    event_loop_lock(loop);
    producer_machine_say_goodbye(&producer->machine);
    event_loop_unlock(loop);
    destroy(producer);
}

const char *wsync_producer_endpoint(const wsync_producer *producer) {
    return channel_endpoint(producer->resources.event_loop.channel);
}

void wsync_producer_cancel(wsync_producer *producer) {
    event_loop_cancel(&producer->resources.event_loop);
}

/* With the lock held. */
static wsync_status await_unmapping(wsync_producer *self, int64_t patience, wsync_error *error) {
    int64_t deadline = clock_now() + patience;
    for (const peer *still_mapped;
         (still_mapped = producer_machine_still_mapped(&self->machine)) != NULL;) {
        int64_t left = deadline - clock_now();
        if (left <= 0) {
            return error_set(error, WSYNC_ERR_TIMEOUT,
                             "consumer %s has not unmapped the producer's memory within %g s",
                             still_mapped->name, clock_seconds(patience));
        }
        TRY(event_loop_wait(&self->resources.event_loop, left, error));
    }
    return WSYNC_OK;
}

wsync_status producer_detach(wsync_producer *self, unsigned transports, int64_t patience,
                             wsync_error *error) {
    event_loop_lock(&self->resources.event_loop);
    /* A consumer whose goodbye is still unread would otherwise be taken for dead. */
    event_loop_deliver(&self->resources.event_loop);
    producer_machine_detach(&self->machine, transports);
    wsync_status status = await_unmapping(self, patience, error);
    producer_machine_detach(&self->machine, 0);
    event_loop_unlock(&self->resources.event_loop);
    self->routes++;
    if (status == WSYNC_OK) {
        lanes_release(self, transports);
    }
    return status;
}

wsync_status producer_make_mappable(wsync_producer *self, const source *wanted,
                                    wsync_error *error) {
    if (self->mappable != wanted) {
        TRY(producer_detach(self, DIRECT_LANE, self->resources.values.timeout, error));
        self->mappable = wanted;
    }
    return WSYNC_OK;
}

static wsync_status unmap_registered(wsync_producer *self, wsync_error *error) {
    return self->mappable == &self->registered
               ? producer_detach(self, DIRECT_LANE, self->resources.values.timeout, error)
               : WSYNC_OK;
}

bool producer_has_consumer_behind(wsync_producer *self) {
    event_loop_lock(&self->resources.event_loop);
    bool found = producer_machine_has_consumer_behind(&self->machine, clock_now());
    event_loop_unlock(&self->resources.event_loop);
    return found;
}

/* `made` is zeroed, and must be destroyed whatever the result. */
static wsync_status make_source(wsync_producer *self, source *made, const wsync_view *views,
                                size_t count, bool needs_data, wsync_error *error) {
    TRY(source_create(made, views, count, needs_data, &self->narrowing, error));
    made->id = made->manifest_id = ++self->last_id;
    const source *earlier[] = {&self->registered, &self->transient};
    for (size_t i = 0; i < COUNT_OF(earlier); i++) {
        if (earlier[i]->id != 0 && manifests_equal(&earlier[i]->sent, &made->sent)) {
            made->manifest_id = earlier[i]->manifest_id;
        }
    }
    return resources_claim_gpu(background_callers_resources(self), made->list.gpu, NULL, error);
}

/* Keeps `made` if all went well. */
static wsync_status replace_source(source *kept, source *made, wsync_status status) {
    source_destroy(status == WSYNC_OK ? kept : made);
    if (status == WSYNC_OK) {
        *kept = *made;
    }
    return status;
}

wsync_status producer_list_transient(wsync_producer *self, const wsync_view *views, size_t count,
                                     bool needs_data, wsync_error *error) {
    if (needs_data == self->transient.has_data &&
        view_list_equals(&self->transient.list, views, count)) {
        return WSYNC_OK;
    }
    source made = {0};
    return replace_source(&self->transient, &made,
                          make_source(self, &made, views, count, needs_data, error));
}

wsync_status wsync_producer_register(wsync_producer *producer, const wsync_view *views,
                                     size_t count, wsync_error *error) {
    TRY(sending_check_idle(producer, error));
    if (view_list_equals(&producer->registered.list, views, count)) {
        return WSYNC_OK;
    }
    source made = {0};
    wsync_status status = make_source(producer, &made, views, count, true, error);
    if (status == WSYNC_OK) {
        status = unmap_registered(producer, error);
    }
    return replace_source(&producer->registered, &made, status);
}

wsync_status wsync_producer_unregister(wsync_producer *producer, wsync_error *error) {
    TRY(sending_check_idle(producer, error));
    TRY(unmap_registered(producer, error));
    source_destroy(&producer->registered);
    return WSYNC_OK;
}

wsync_status wsync_producer_release(wsync_producer *producer, wsync_error *error) {
    TRY(sending_check_idle(producer, error));
    TRY(background_release(producer, error));
    TRY(producer_detach(producer, ALL_LANES & ~DIRECT_LANE, producer->resources.values.timeout,
                        error));
    quantizer_release(&producer->quantizer);
    copies_release(&producer->copies);
    return WSYNC_OK;
}

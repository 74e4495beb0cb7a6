/* A producer between updates: its life, its lists of tensors and the memory that it shares. */
#include "producer/producer.h"

#include <stdlib.h>

#include "common/base/identity.h"
#include "common/base/log.h"
#include "producer/background.h"
#include "producer/concert.h"
#include "producer/dispatch.h"
#include "producer/lanes.h"
#include "producer/reader.h"
#include "producer/sending.h"

#define DIRECT_LANE (1U << TRANSPORT_CUDA_DIRECT)
#define ALL_LANES ((1U << TRANSPORT_COUNT) - 1)
#define CLOSING_PATIENCE (2 * SECOND)

static void on_message(void *context, channel_peer from, const message *received, int64_t now) {
    wsync_producer *self = context;
    transport_kind carried = transport_of_message(received);
    if (carried != TRANSPORT_AUTO) {
        dispatch_receive(self, carried, from, received);
    } else if (received->type == MESSAGE_LOCATE) {
        crew_receive(self->crew, from, received);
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
        crew_keep_waiting(self->crew);
    }
    return next;
}

static wsync_status start(wsync_producer *self, const wsync_settings *chosen, wsync_error *error) {
    party *own = &self->party;
    TRY(party_init(own, chosen, error));
    self->mappable = &self->registered;
    self->narrowing.dtype = own->values.dtype;
    TRY(name_filter_add_list(&self->narrowing.spared, own->values.keep_dtype, error));
    TRY(name_filter_add_list(&self->narrowing.quantized, own->values.fp8, error));
    self->narrowing.tables = &self->quantizer.tables;
    mover_init(&self->quantizer.mover, true, &own->values, &own->pump.waiter, own->pool);
    mover_init(&self->copies.mover, true, &own->values, &own->pump.waiter, own->pool);
    TRY(lanes_create(self, error));
    TRY(crew_create(&self->crew, own, error));
    producer_machine_init(&self->machine, &own->values, identity_random(), pump_outbox(&own->pump));
    channel *listener = NULL;
    settings listening = own->values;
    TRY(crew_own_endpoint(&own->values, listening.endpoint, error));
    TRY(channel_listen(&listening, "sync", &listener, error));
    pump_hooks hooks = {.receive = on_message, .tick = on_tick, .context = self};
    return pump_start(&own->pump, listener, &own->values, hooks, error);
}

static void destroy(wsync_producer *self) {
    dispatch_dismiss(self, ALL_LANES);
    crew_destroy(self->crew);
    party_destroy(&self->party);
    lanes_destroy(self);
    quantizer_release(&self->quantizer);
    copies_release(&self->copies);
    concert_destroy(&self->concert);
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
    if (producer == NULL || party_is_inherited(&producer->party)) {
        return;
    }
    pump *feed = &producer->party.pump;
    wsync_producer_abort(producer, "the producer was closed");
    background_end(producer);
    /* The caller may be closing because of a cancel, and is about to free what consumers map. */
    waiter_init(&feed->waiter, NULL, NULL);
    wsync_error error = WSYNC_ERROR_INIT;
    int64_t patience = SMALLER(producer->party.values.timeout, CLOSING_PATIENCE);
    if (producer_detach(producer, ALL_LANES, patience, &error) != WSYNC_OK) {
        log_write(WSYNC_LOG_WARNING, "closing although %s", error.message);
    }
    pump_stop(feed);
    pump_lock(feed);
    producer_machine_say_goodbye(&producer->machine);
    pump_unlock(feed);
    destroy(producer);
}

const char *wsync_producer_endpoint(const wsync_producer *producer) {
    return channel_endpoint(producer->party.pump.channel);
}

void wsync_producer_cancel(wsync_producer *producer) {
    pump_cancel(&producer->party.pump);
}

/* With the lock held. */
static wsync_status await_unmapping(wsync_producer *self, int64_t patience, wsync_error *error) {
    int64_t deadline = clock_now() + patience;
    for (const peer *holdout; (holdout = producer_machine_holdout(&self->machine)) != NULL;) {
        int64_t left = deadline - clock_now();
        if (left <= 0) {
            return error_set(error, WSYNC_ERR_TIMEOUT,
                             "consumer %s has not unmapped the producer's memory within %g s",
                             holdout->name, clock_seconds(patience));
        }
        TRY(pump_pause(&self->party.pump, left, error));
    }
    return WSYNC_OK;
}

wsync_status producer_detach(wsync_producer *self, unsigned transports, int64_t patience,
                             wsync_error *error) {
    pump_lock(&self->party.pump);
    /* A consumer whose goodbye is still unread would otherwise be taken for dead. */
    pump_deliver(&self->party.pump);
    producer_machine_detach(&self->machine, transports);
    wsync_status status = await_unmapping(self, patience, error);
    producer_machine_detach(&self->machine, 0);
    pump_unlock(&self->party.pump);
    self->routes++;
    if (status == WSYNC_OK) {
        lanes_release(self, transports);
    }
    return status;
}

wsync_status producer_make_mappable(wsync_producer *self, const source *wanted,
                                    wsync_error *error) {
    if (self->mappable != wanted) {
        TRY(producer_detach(self, DIRECT_LANE, self->party.values.timeout, error));
        self->mappable = wanted;
    }
    return WSYNC_OK;
}

static wsync_status unmap_registered(wsync_producer *self, wsync_error *error) {
    return self->mappable == &self->registered
               ? producer_detach(self, DIRECT_LANE, self->party.values.timeout, error)
               : WSYNC_OK;
}

bool producer_has_laggard(wsync_producer *self) {
    pump_lock(&self->party.pump);
    bool found = producer_machine_has_laggard(&self->machine, clock_now());
    pump_unlock(&self->party.pump);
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
    return party_claim_gpu(background_callers_party(self), made->list.gpu, NULL, error);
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
    TRY(producer_detach(producer, ALL_LANES & ~DIRECT_LANE, producer->party.values.timeout, error));
    quantizer_release(&producer->quantizer);
    copies_release(&producer->copies);
    return WSYNC_OK;
}

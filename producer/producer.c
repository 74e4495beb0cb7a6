/* The public calls between updates: a producer's life, its registered tensors and its memory. */
#include "producer/producer.h"

#include <stdlib.h>

static wsync_status start(wsync_producer *self, const wsync_settings *chosen, wsync_error *error) {
    TRY(resources_init(&self->resources, chosen, error));
    TRY(dtype_rules_init(&self->rules, &self->resources.values, error));
    TRY(send_create(&self->send, &self->resources, &self->rules, &self->changes, error));
    self->snapshots.own = &self->resources;
    self->snapshots.rules = &self->rules;
    self->snapshots.send = self->send;
    return WSYNC_OK;
}

static void destroy(wsync_producer *self) {
    if (self->send != NULL) {
        send_destroy(self->send);
    }
    snapshots_destroy(&self->snapshots);
    resources_destroy(&self->resources);
    changes_destroy(&self->changes);
    dtype_rules_destroy(&self->rules);
    tensor_list_destroy(&self->registered);
    tensor_list_destroy(&self->passed);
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
    if (producer != NULL && !resources_is_inherited(&producer->resources)) {
        wsync_producer_abort(producer, "the producer was closed");
        snapshots_end(&producer->snapshots);
        send_shut_down(producer->send);
        destroy(producer);
    }
}

const char *wsync_producer_endpoint(const wsync_producer *producer) {
    return channel_endpoint(producer->resources.event_loop.channel);
}

void wsync_producer_cancel(wsync_producer *producer) {
    event_loop_cancel(&producer->resources.event_loop);
}

wsync_status producer_check_process(const wsync_producer *self, wsync_error *error) {
    return resources_is_inherited(&self->resources)
               ? error_set(error, WSYNC_ERR_INVALID, "a producer cannot be used after a fork")
               : WSYNC_OK;
}

wsync_status producer_check_idle(const wsync_producer *self, wsync_error *error) {
    TRY(producer_check_process(self, error));
    bool is_open =
        self->snapshots.are_active ? self->snapshots.is_adding : send_is_open(self->send);
    return is_open
               ? error_set(error, WSYNC_ERR_INVALID, "an update is open; finish or abort it first")
               : WSYNC_OK;
}

wsync_status producer_set_list(wsync_producer *self, tensor_list *list, const wsync_view *views,
                               size_t count, bool needs_data, wsync_error *error) {
    if (needs_data == list->has_data && view_list_equals(&list->given, views, count)) {
        return WSYNC_OK;
    }
    tensor_list made = {0};
    TRY(tensor_list_create(&made, views, count, needs_data, &self->rules, error));
    /* Consumers keep their plans for as long as the manifest has the same id. */
    const tensor_list *earlier[] = {&self->registered, &self->passed};
    for (size_t i = 0; i < COUNT_OF(earlier); i++) {
        if (earlier[i]->id != 0 && manifests_equal(&earlier[i]->sent, &made.sent)) {
            made.manifest_id = earlier[i]->manifest_id;
        }
    }
    wsync_status status = resources_claim_gpu(snapshots_callers_resources(&self->snapshots),
                                              made.given.gpu, NULL, error);
    /* While snapshots are active consumers map those, so this leaves their thread's routes alone.
     */
    status =
        status == WSYNC_OK ? route_table_replace(send_routes(self->send), list, error) : status;
    tensor_list_destroy(status == WSYNC_OK ? list : &made);
    if (status == WSYNC_OK) {
        *list = made;
    }
    return status;
}

wsync_status wsync_producer_register(wsync_producer *producer, const wsync_view *views,
                                     size_t count, wsync_error *error) {
    TRY(producer_check_idle(producer, error));
    return producer_set_list(producer, &producer->registered, views, count, true, error);
}

wsync_status wsync_producer_unregister(wsync_producer *producer, wsync_error *error) {
    TRY(producer_check_idle(producer, error));
    TRY(route_table_unmap(send_routes(producer->send), &producer->registered, error));
    tensor_list_destroy(&producer->registered);
    return WSYNC_OK;
}

wsync_status wsync_producer_release(wsync_producer *producer, wsync_error *error) {
    TRY(producer_check_idle(producer, error));
    TRY(snapshots_release(&producer->snapshots, error));
    return send_release(producer->send, error);
}

/* A consumer between updates: opening and closing, binding and selecting, and waiting for an
 * offer. */
#include "consumer/consumer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/protocol/shard_map_codec.h"
#include "consumer/atomic/atomic.h"
#include "consumer/output/load.h"
#include "consumer/transfer/assembly.h"

static wsync_status start(wsync_consumer *self, const wsync_settings *chosen,
                          wsync_observer inner_observer, void *context, wsync_error *error) {
    resources *own = &self->resources;
    TRY(resources_init(own, chosen, error));
    if (own->values.name[0] == '\0') {
        char host[128] = "";
        (void)gethostname(host, sizeof(host) - 1);
        (void)snprintf(own->values.name, sizeof(own->values.name), "%s:%d", host, (int)getpid());
    }
    TRY(resources_check_replica(&own->values, error));
    TRY(connection_set_init(&self->connections, own, error));
    self->machine = &self->connections.connections[0]->machine;
    self->transport = "";
    self->update = (wsync_update){.consumer = self, .tensors = &self->streamed};
    plan_runner_init(&self->plan_runner, false, &own->values, &own->event_loop.waiter, own->pool);
    if (inner_observer != NULL) {
        own->values.observer = inner_observer;
        own->values.observer_context = context;
    } else if (own->values.atomic) {
        return atomic_start(self, chosen, error);
    }
    channel *connector = NULL;
    TRY(channel_connect(&own->values, "sync", &connector, error));
    return event_loop_start(&own->event_loop, connector, &own->values,
                            connection_set_hooks(&self->connections), error);
}

static void release_memory(wsync_consumer *self) {
    loading_destroy(&self->load);
    patching_release(&self->patching);
    kept_plan_destroy(&self->apply_plan);
    kept_plan_destroy(&self->verify_plan);
    for (size_t i = 0; i < self->connections.count; i++) {
        kept_plan_destroy(&self->connections.connections[i]->plan);
        chunk_fences_destroy(&self->connections.connections[i]->marks);
    }
    plan_runner_release(&self->plan_runner);
}

static void destroy(wsync_consumer *self) {
    atomic_destroy(self->atomic);
    resources_destroy(&self->resources);
    release_memory(self);
    connection_set_destroy(&self->connections);
    assembly_destroy(&self->assembly);
    manifest_destroy(&self->listed);
    manifest_destroy(&self->streamed);
    manifest_destroy(&self->arrived);
    blob_destroy(&self->encoded);
    name_filter_destroy(&self->selection);
    binding_destroy(&self->binding);
    held_tensors_destroy(&self->held);
    free(self);
}

wsync_status consumer_open_inner(const wsync_settings *chosen, wsync_observer observer,
                                 void *context, wsync_consumer **consumer, wsync_error *error) {
    *consumer = NULL;
    wsync_consumer *self = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    wsync_status status = start(self, chosen, observer, context, error);
    if (status != WSYNC_OK) {
        destroy(self);
        return status;
    }
    *consumer = self;
    return WSYNC_OK;
}

wsync_status wsync_consumer_open(const wsync_settings *chosen, wsync_consumer **consumer,
                                 wsync_error *error) {
    return consumer_open_inner(chosen, NULL, NULL, consumer, error);
}

void wsync_consumer_close(wsync_consumer *consumer) {
    if (consumer == NULL || resources_is_inherited(&consumer->resources)) {
        return;
    }
    if (consumer->atomic != NULL) {
        atomic_close(consumer);
    } else {
        wsync_update_abort(&consumer->update, "the consumer was closed");
        event_loop_stop(&consumer->resources.event_loop);
        connection_set_say_goodbye(&consumer->connections);
    }
    destroy(consumer);
}

void wsync_consumer_cancel(wsync_consumer *consumer) {
    event_loop_cancel(&consumer->resources.event_loop);
}

wsync_state wsync_consumer_state(wsync_consumer *consumer, int64_t *version) {
    /* A forked child may have inherited the lock held. */
    bool locks = !resources_is_inherited(&consumer->resources);
    if (locks) {
        event_loop_lock(&consumer->resources.event_loop);
    }
    wsync_state state = consumer->machine->state;
    if (state == WSYNC_READY && version != NULL) {
        *version = consumer->machine->version;
    }
    if (locks) {
        event_loop_unlock(&consumer->resources.event_loop);
    }
    return state;
}

void consumer_mark_dirty(wsync_consumer *self) {
    event_loop_lock(&self->resources.event_loop);
    consumer_machine_mark_dirty(self->machine);
    event_loop_unlock(&self->resources.event_loop);
}

/* Pieces of several ranks are put together in scratch memory, so only rank 0's route is lent. */
void consumer_lend(wsync_consumer *consumer, bool is_lent) {
    if (consumer->atomic == NULL) {
        event_loop_lock(&consumer->resources.event_loop);
        consumer->update.lead->routes.is_lent = is_lent;
        route_set_tidy(&consumer->update.lead->routes);
        event_loop_unlock(&consumer->resources.event_loop);
    }
}

const char *wsync_consumer_transport(const wsync_consumer *consumer) {
    return consumer->transport;
}

wsync_status consumer_check_idle(const wsync_consumer *self, wsync_error *error) {
    if (resources_is_inherited(&self->resources)) {
        return error_set(error, WSYNC_ERR_INVALID, "a consumer cannot be used after a fork");
    }
    if (self->update.stage == UPDATE_READING) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "an update is being read; finish or abort it first");
    }
    return WSYNC_OK;
}

wsync_status wsync_consumer_bind(wsync_consumer *consumer, const wsync_view *views, size_t count,
                                 uint32_t flags, wsync_error *error) {
    TRY(consumer_check_idle(consumer, error));
    if ((flags & ~(uint32_t)(WSYNC_ALLOW_MISSING | WSYNC_ALLOW_UNEXPECTED | WSYNC_CAST)) != 0) {
        return error_set(error, WSYNC_ERR_INVALID, "unknown flags %#x", flags);
    }
    binding *bound = &consumer->binding;
    if (!view_list_equals(&bound->list, views, count)) {
        TRY(binding_replace(bound, views, count, error));
        consumer->verify_plan.is_built = false;
        consumer->binding_generation++;
    }
    consumer->binds++;
    consumer->binding_generation += bound->flags != flags;
    bound->flags = flags;
    TRY(resources_claim_gpu(&consumer->resources, bound->list.gpu, NULL, error));
    return atomic_note_binding(consumer, error);
}

static bool selects_the_same(const name_filter *selection, const char *const *patterns,
                             size_t count) {
    bool same = count == selection->patterns.count;
    for (size_t i = 0; same && i < count; i++) {
        same =
            patterns[i] != NULL && strcmp(patterns[i], manifest_name(&selection->patterns, i)) == 0;
    }
    return same;
}

wsync_status wsync_consumer_select(wsync_consumer *consumer, const char *const *patterns,
                                   size_t count, wsync_error *error) {
    TRY(consumer_check_idle(consumer, error));
    if (count > 0 && patterns == NULL) {
        return error_set(error, WSYNC_ERR_INVALID, "the patterns are NULL");
    }
    if (selects_the_same(&consumer->selection, patterns, count)) {
        return WSYNC_OK;
    }
    name_filter made = {0};
    wsync_status status = WSYNC_OK;
    for (size_t i = 0; status == WSYNC_OK && i < count; i++) {
        status = patterns[i] != NULL ? name_filter_add(&made, span_of_text(patterns[i]), error)
                                     : error_set(error, WSYNC_ERR_INVALID, "a pattern is NULL");
    }
    name_filter_destroy(status == WSYNC_OK ? &consumer->selection : &made);
    if (status == WSYNC_OK) {
        consumer->selection = made;
        consumer->binding_generation++;
    }
    return status == WSYNC_OK ? atomic_note_binding(consumer, error) : status;
}

wsync_status wsync_consumer_release(wsync_consumer *consumer, wsync_error *error) {
    TRY(consumer_check_idle(consumer, error));
    release_memory(consumer);
    for (size_t i = 0; i < consumer->connections.count; i++) {
        route_set_release(&consumer->connections.connections[i]->routes);
    }
    if (consumer->atomic != NULL) {
        atomic_release(consumer);
    }
    return WSYNC_OK;
}

/* With the lock held. */
static wsync_status await_offer(wsync_consumer *self, int64_t patience, wsync_error *error) {
    event_loop *post = &self->resources.event_loop;
    int64_t deadline = clock_now() + patience;
    event_loop_deliver(post);
    /* Only now, since a drop that came before this poll is not meant for it. The worker that fills
     * a spare copy always polls, and is not to be stopped. */
    self->machine->is_polling = !self->resources.values.atomic;
    self->machine->interruption.status = WSYNC_OK;
    while (self->machine->pending.update == 0) {
        if (self->machine->interruption.status != WSYNC_OK) {
            return error_copy(error, &self->machine->interruption);
        }
        TRY(channel_check(post->channel, error));
        if (self->machine->refusal.status != WSYNC_OK) {
            return error_set(error, WSYNC_ERR_PROTOCOL,
                             "the producer on endpoint %s refuses this consumer: %s",
                             self->resources.values.endpoint, self->machine->refusal.message);
        }
        int64_t left = deadline - clock_now();
        if (left <= 0) {
            break;
        }
        TRY(event_loop_wait(post, left, error));
        post->hooks.tidy(post->hooks.context);
    }
    return WSYNC_OK;
}

static bool needs_listing(const wsync_consumer *self) {
    const offer *taken = &self->update.offer;
    return taken->manifest != 0 &&
           (taken->manifest != self->listed_id || taken->epoch != self->listed_epoch);
}

/* With the lock held. */
static wsync_status take_offer(wsync_consumer *self, wsync_error *error) {
    if (self->update.listing != 0) {
        manifest spare = self->arrived;
        self->arrived = self->streamed;
        self->streamed = spare;
    }
    self->connections.held_until = 0;
    self->update = (wsync_update){.consumer = self,
                                  .offer = self->machine->taken,
                                  .tensors = &self->streamed,
                                  .lead = self->connections.connections[0],
                                  .stage = UPDATE_UNREAD,
                                  .failure = WSYNC_ERROR_INIT};
    return !needs_listing(self) || blob_assign(&self->encoded, blob_span(&self->machine->manifest))
               ? WSYNC_OK
               : error_no_memory(error);
}

static wsync_status list_tensors(wsync_consumer *self, wsync_error *error) {
    wsync_update *update = &self->update;
    manifest_clear(&self->streamed);
    if (update->offer.epoch != self->listed_epoch) {
        TRY(connection_set_arrange(&self->connections, NULL, NULL, error));
    }
    if (needs_listing(self)) {
        self->listed_id = 0;
        self->listings++;
        manifest_clear(&self->listed);
        wsync_status status =
            update->offer.shard_map
                ? shard_map_decode(&self->assembly.holders, blob_span(&self->encoded), error)
                : message_decode_entries(&self->listed, blob_span(&self->encoded), error);
        TRY(status);
        self->listed_id = update->offer.manifest;
        self->listed_epoch = update->offer.epoch;
    }
    if (update->offer.manifest != 0) {
        update->tensors = update->offer.shard_map ? &self->assembly.holders.tensors : &self->listed;
    }
    return WSYNC_OK;
}

static wsync_status explain_silence(const wsync_consumer *self, bool has_joined,
                                    wsync_error *error) {
    const settings *values = &self->resources.values;
    return error_set(error, WSYNC_ERR_TIMEOUT,
                     has_joined ? "the producer on endpoint %s offered nothing within %g s"
                                : "no producer appeared on endpoint %s within %g s",
                     values->endpoint, clock_seconds(values->accept_timeout));
}

wsync_status wsync_consumer_poll(wsync_consumer *consumer, double seconds, wsync_update **update,
                                 wsync_error *error) {
    *update = NULL;
    wsync_update *own = &consumer->update;
    bool insists = seconds == WSYNC_ACCEPT_TIMEOUT;
    if (!insists && (isnan(seconds) || seconds < 0)) {
        return error_set(error, WSYNC_ERR_INVALID, "cannot wait for %g seconds", seconds);
    }
    if (own->stage == UPDATE_UNREAD && !own->is_begun && reading_check(own, NULL) == WSYNC_OK) {
        *update = own;
        return WSYNC_OK;
    }
    wsync_update_abort(own, "the consumer polled again before it had finished the update");
    TRY(consumer_check_idle(consumer, error));
    int64_t patience = insists ? consumer->resources.values.accept_timeout
                               : (int64_t)(fmin(seconds, clock_seconds(LONGEST_DURATION)) * SECOND);
    if (consumer->atomic != NULL) {
        TRY(atomic_poll(consumer, patience, error));
        *update = own->stage == UPDATE_UNREAD ? own : NULL;
        return *update == NULL && insists
                   ? explain_silence(consumer, atomic_has_joined(consumer), error)
                   : WSYNC_OK;
    }
    event_loop_lock(&consumer->resources.event_loop);
    wsync_status status = await_offer(consumer, patience, error);
    consumer->machine->is_polling = false;
    bool is_taken = status == WSYNC_OK && consumer_machine_take(consumer->machine);
    bool has_joined = consumer->machine->epoch != 0;
    if (is_taken) {
        status = take_offer(consumer, &own->failure);
    }
    event_loop_unlock(&consumer->resources.event_loop);
    if (!is_taken) {
        return status == WSYNC_OK && insists ? explain_silence(consumer, has_joined, error)
                                             : status;
    }
    TRY(reading_conclude(own, status == WSYNC_OK ? list_tensors(consumer, &own->failure) : status,
                         error));
    *update = own;
    return WSYNC_OK;
}

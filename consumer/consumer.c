/* The public calls on a consumer. They choose its input, by the setting `apply`. */
#include <math.h>
#include <stdlib.h>

#include "consumer/atomic/atomic_input.h"
#include "consumer/handle.h"
#include "consumer/input/producer_input.h"

static bool is_atomic(const wsync_consumer *self) {
    return self->resources.values.atomic;
}

static wsync_status start(wsync_consumer *self, const wsync_settings *chosen, wsync_error *error) {
    resources *own = &self->resources;
    self->update.consumer = self;
    TRY(resources_init(own, chosen, error));
    TRY(resources_check_replica(&own->values, error));
    TRY(is_atomic(self) ? atomic_input_open(&self->input, own, chosen, &self->reader.target, error)
                        : producer_input_open(&self->input, own, error));
    reader_init(&self->reader, self->input, false);
    return WSYNC_OK;
}

wsync_status wsync_consumer_open(const wsync_settings *chosen, wsync_consumer **consumer,
                                 wsync_error *error) {
    *consumer = NULL;
    wsync_consumer *self = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    wsync_status status = start(self, chosen, error);
    if (status != WSYNC_OK) {
        wsync_consumer_close(self);
        return status;
    }
    *consumer = self;
    return WSYNC_OK;
}

void wsync_consumer_close(wsync_consumer *consumer) {
    if (consumer == NULL || resources_is_inherited(&consumer->resources)) {
        return;
    }
    const char *reason = "the consumer was closed";
    if (is_atomic(consumer) && consumer->reader.stage != UPDATE_OVER) {
        atomic_input_leave(consumer->input, reason);
    }
    reader_abort(&consumer->reader, reason);
    (is_atomic(consumer) ? atomic_input_close : producer_input_close)(consumer->input);
    reader_destroy(&consumer->reader);
    resources_destroy(&consumer->resources);
    free(consumer);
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
    wsync_state state = consumer->input->machine->state;
    if (state == WSYNC_READY && version != NULL) {
        *version = consumer->input->machine->version;
    }
    if (locks) {
        event_loop_unlock(&consumer->resources.event_loop);
    }
    return state;
}

const char *wsync_consumer_transport(const wsync_consumer *consumer) {
    return consumer->input->transport;
}

/* If an update is open, the spare is laid out for the new target only when that ends. */
static wsync_status note_target(wsync_consumer *self, wsync_error *error) {
    return is_atomic(self) && self->reader.stage == UPDATE_OVER
               ? atomic_input_note_target(self->input, error)
               : WSYNC_OK;
}

wsync_status wsync_consumer_bind(wsync_consumer *consumer, const wsync_view *views, size_t count,
                                 uint32_t flags, wsync_error *error) {
    TRY(reader_check_idle(&consumer->reader, error));
    TRY(target_bind(&consumer->reader.target, views, count, flags, error));
    return note_target(consumer, error);
}

wsync_status wsync_consumer_select(wsync_consumer *consumer, const char *const *patterns,
                                   size_t count, wsync_error *error) {
    target *selecting = &consumer->reader.target;
    uint64_t generation = selecting->generation;
    TRY(reader_check_idle(&consumer->reader, error));
    TRY(target_select(selecting, patterns, count, error));
    return selecting->generation != generation ? note_target(consumer, error) : WSYNC_OK;
}

wsync_status wsync_consumer_release(wsync_consumer *consumer, wsync_error *error) {
    TRY(reader_check_idle(&consumer->reader, error));
    reader_free_memory(&consumer->reader);
    (is_atomic(consumer) ? atomic_input_free_memory : producer_input_free_memory)(consumer->input);
    return WSYNC_OK;
}

static wsync_status explain_silence(const wsync_consumer *self, wsync_error *error) {
    const settings *values = &self->resources.values;
    bool has_joined = (is_atomic(self) ? atomic_input_has_joined : input_has_joined)(self->input);
    return error_set(error, WSYNC_ERR_TIMEOUT,
                     has_joined ? "the producer on endpoint %s offered nothing within %g s; if its "
                                  "steps take longer, raise accept_timeout"
                                : "no producer appeared on endpoint %s within %g s; start one with "
                                  "the same endpoint, or raise accept_timeout",
                     values->endpoint, clock_seconds(values->accept_timeout));
}

wsync_status wsync_consumer_poll(wsync_consumer *consumer, double seconds, wsync_update **update,
                                 wsync_error *error) {
    *update = NULL;
    bool insists = seconds == WSYNC_ACCEPT_TIMEOUT;
    if (!insists && (isnan(seconds) || seconds < 0)) {
        return error_set(error, WSYNC_ERR_INVALID, "cannot wait for %g seconds", seconds);
    }
    int64_t longest = insists ? consumer->resources.values.accept_timeout
                              : (int64_t)(fmin(seconds, clock_seconds(LONGEST_DURATION)) * SECOND);
    bool is_offered = false;
    TRY(reader_poll(&consumer->reader, longest, &is_offered, error));
    *update = is_offered ? &consumer->update : NULL;
    return !is_offered && insists ? explain_silence(consumer, error) : WSYNC_OK;
}

wsync_status wsync_consumer_verify(wsync_consumer *consumer, wsync_stream stream,
                                   void (*differs)(void *context, const char *name), void *context,
                                   wsync_error *error) {
    TRY(reader_check_idle(&consumer->reader, error));
    if (!target_has_digests(&consumer->reader.target)) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "there is nothing to verify against: the last update must have been "
                         "applied to these destinations, with digest = true");
    }
    wsync_status status = target_verify(&consumer->reader.target, stream, differs, context, error);
    if (status == WSYNC_ERR_CORRUPT) {
        input_mark_dirty(consumer->input);
    }
    return status;
}

#include "relay/relay.h"

#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/thread.h"
#include "common/transport/transport.h"
#include "relay/forwarder.h"

#define CIRCLE_REMEDY "its upstream must be the endpoint of the trainer, or of a relay nearer to it"

struct relay {
    forwarder forwarder;
    pthread_t thread;
    bool is_running;
    atomic_bool stops;

    /* Only its thread uses these. */
    bool is_connected;
    int64_t warn_at; /* if it is still not connected then */

    /* The rest is under the lock. */
    pthread_mutex_t lock;
    wsync_error failure;
    wsync_report *reports[RELAY_KEPT_REPORTS];
    uint64_t reports_made;
    uint64_t reports_taken;
};

/* ---- On its thread ---- */

static bool observe(void *context, const wsync_progress *progress) {
    (void)progress;
    relay *self = context;
    return !atomic_load(&self->stops) && !atomic_load(&self->forwarder.uplink.is_in_circle);
}

static void keep_report(void *context, wsync_report *report) {
    relay *self = context;
    pthread_mutex_lock(&self->lock);
    wsync_report **slot = &self->reports[self->reports_made++ % RELAY_KEPT_REPORTS];
    if (self->reports_made - self->reports_taken > RELAY_KEPT_REPORTS) {
        wsync_report_destroy(*slot);
        self->reports_taken++;
    }
    *slot = report;
    pthread_mutex_unlock(&self->lock);
}

/* A relay waits for its producer without a limit, so only the log can show a wrong endpoint. */
static void log_connection(relay *self) {
    const settings *values = &self->forwarder.writer.resources.values;
    /* A producer may come, send a version and go within one step. */
    bool is_connected =
        self->forwarder.is_received || input_has_joined(self->forwarder.writer.input);
    if (is_connected && !self->is_connected) {
        log_write(WSYNC_LOG_INFO, "reached the producer on endpoint %s", values->endpoint);
    }
    self->is_connected = is_connected;
    if (is_connected || self->warn_at == 0) {
        self->warn_at = clock_now() + values->timeout;
    } else if (clock_now() >= self->warn_at) {
        log_write(WSYNC_LOG_WARNING,
                  "no producer has answered on endpoint %s for %g s; the relay goes on waiting, "
                  "so start the trainer, or check that this is its endpoint",
                  values->endpoint, clock_seconds(values->timeout));
        self->warn_at = INT64_MAX;
    }
}

/* A relay that is refused from the start is set up wrongly. One that has been let in goes on
 * serving what it has, since its next producer may let it in again. */
static wsync_status serve(relay *self, wsync_error *error) {
    bool has_joined = false;
    wsync_error last = WSYNC_ERROR_INIT;
    while (observe(self, NULL)) {
        wsync_status status = forwarder_step(&self->forwarder, error);
        log_connection(self);
        has_joined = has_joined || self->is_connected;
        if (status == WSYNC_OK || status == WSYNC_ERR_CANCELLED) {
            continue;
        }
        if (!has_joined) {
            return status;
        }
        if (strcmp(error->message, last.message) != 0) {
            log_write(WSYNC_LOG_WARNING, "%s", error->message);
        }
        last = *error;
        clock_sleep(WAITER_INTERVAL);
    }
    return atomic_load(&self->stops)
               ? error_set(error, WSYNC_ERR_CANCELLED, "cancelled")
               : error_set(error, WSYNC_ERR_SETTINGS,
                           "endpoint %s leads back to this relay; " CIRCLE_REMEDY,
                           self->forwarder.writer.resources.values.endpoint);
}

static void *run(void *context) {
    relay *self = context;
    pthread_setname_np(pthread_self(), "wsync-relay");
    wsync_error failure = WSYNC_ERROR_INIT;
    failure.status = serve(self, &failure);
    pthread_mutex_lock(&self->lock);
    self->failure = failure;
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

/* ---- For its owner ---- */

/* A file or a variable that is meant for the trainer or the workers may set these otherwise. */
static wsync_status fix_settings(wsync_settings *given, wsync_error *error) {
    static const char *const fixed[][2] = {
        {"device", "cpu"},  {"spare_device", "cpu"}, {"apply", "atomic"},
        {"digest", "true"}, {"dtype", "auto"},       {"keep_dtype", ""},
        {"fp8", ""},        {"cast", "false"},       {"rank", "auto"},
        {"replica", ""},    {"world_size", "auto"},  {"consumers", "1"}};
    for (size_t i = 0; i < COUNT_OF(fixed); i++) {
        const char *value = NULL;
        const char *origin = NULL;
        TRY(wsync_settings_get(given, fixed[i][0], &value, &origin, error));
        if (strcmp(origin, "argument") == 0 && strcmp(value, fixed[i][1]) != 0) {
            return error_set(
                error, WSYNC_ERR_SETTINGS,
                "a relay is one process that passes each version on unchanged, through "
                "host memory, to whoever is there; leave out %s",
                fixed[i][0]);
        }
        TRY(wsync_settings_set(given, fixed[i][0], fixed[i][1], error));
    }
    return WSYNC_OK;
}

/* Even one from a file is refused, since a transport that the user named never falls back. */
static wsync_status check_transport(const wsync_settings *given, const char *side,
                                    wsync_error *error) {
    transport_kind named = settings_values(given)->transport;
    return named == TRANSPORT_AUTO || !transport_ops_of(named)->needs_gpus
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_SETTINGS,
                           "a relay uses no GPU, so it cannot %s over %s; give it transport = auto",
                           side, transport_name(named));
}

wsync_status relay_create(relay **self, wsync_error *error) {
    *self = calloc(1, sizeof(**self));
    if (*self == NULL) {
        return error_no_memory(error);
    }
    pthread_mutex_init(&(*self)->lock, NULL);
    return WSYNC_OK;
}

wsync_status relay_start(relay *self, wsync_settings *upstream, wsync_settings *downstream,
                         wsync_error *error) {
    const settings *values = settings_values(downstream);
    if (strcmp(settings_values(upstream)->endpoint, values->endpoint) == 0) {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "the relay would receive from its own endpoint %s; " CIRCLE_REMEDY,
                         values->endpoint);
    }
    TRY(check_transport(downstream, "send", error));
    TRY(check_transport(upstream, "receive", error));
    TRY(fix_settings(upstream, error));
    TRY(fix_settings(downstream, error));
    wsync_settings_set_observer(downstream, observe, self);
    self->forwarder.accept_timeout = values->accept_timeout;
    self->forwarder.keep_report = keep_report;
    self->forwarder.context = self;
    TRY(wsync_producer_open(downstream, &self->forwarder.downstream, error));
    TRY(forwarder_open(&self->forwarder, upstream, observe, error));
    self->is_running = thread_start(&self->thread, run, self);
    return self->is_running ? WSYNC_OK : error_from_errno(error, "cannot start the relay's thread");
}

void relay_close(relay *self) {
    if (self == NULL) {
        return;
    }
    relay_cancel(self);
    if (self->is_running) {
        pthread_join(self->thread, NULL);
    }
    forwarder_destroy(&self->forwarder);
    wsync_producer_close(self->forwarder.downstream);
    for (wsync_report *report; (report = relay_take_report(self)) != NULL;) {
        wsync_report_destroy(report);
    }
    pthread_mutex_destroy(&self->lock);
    free(self);
}

void relay_cancel(relay *self) {
    atomic_store(&self->stops, true);
}

wsync_status relay_check(relay *self, wsync_error *error) {
    pthread_mutex_lock(&self->lock);
    wsync_status status =
        self->failure.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &self->failure);
    pthread_mutex_unlock(&self->lock);
    return status;
}

wsync_producer *relay_downstream(relay *self) {
    return self->forwarder.downstream;
}

bool relay_version(relay *self, int64_t *version) {
    input *from = self->forwarder.writer.input;
    event_loop_lock(&from->resources->event_loop);
    bool is_ready = from->machine->state == WSYNC_READY;
    *version = from->machine->version;
    event_loop_unlock(&from->resources->event_loop);
    return is_ready;
}

wsync_report *relay_take_report(relay *self) {
    pthread_mutex_lock(&self->lock);
    wsync_report *report = self->reports_taken < self->reports_made
                               ? self->reports[self->reports_taken++ % RELAY_KEPT_REPORTS]
                               : NULL;
    pthread_mutex_unlock(&self->lock);
    return report;
}

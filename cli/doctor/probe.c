#include "cli/doctor/probe.h"

#include <inttypes.h>
#include <stdio.h>

#include "cli/interrupt.h"
#include "common/base/memory.h"
#include "common/device/device_name.h"

enum {
    TIMED_UPDATES = 3,
    CHUNKS = 4
};

/* A job's settings that would change what is moved, or among whom. */
static const char *const overridden[][2] = {
    {"rank", "0"},      {"world_size", "1"},  {"replica", ""},    {"consumers", "1"},
    {"name", "doctor"}, {"dtype", "auto"},    {"keep_dtype", ""}, {"fp8", ""},
    {"delta", "false"}, {"apply", "in-place"}};

static wsync_status configure(const probe *self, wsync_settings *configured,
                              const probe_order *order, wsync_error *error) {
    for (size_t i = 0; i < COUNT_OF(overridden); i++) {
        TRY(wsync_settings_set(configured, overridden[i][0], overridden[i][1], error));
    }
    if (settings_values(configured)->chunk_size == 0) {
        char size[24];
        snprintf(size, sizeof size, "%" PRIu64, order->bytes / CHUNKS);
        TRY(wsync_settings_set(configured, "chunk_size", size, error));
    }
    TRY(options_has(self->given, "timeout")
            ? WSYNC_OK
            : wsync_settings_set(configured, "timeout", "10s", error));
    TRY(wsync_settings_set(configured, "accept_timeout", "20s", error));
    wsync_settings_set_observer(configured, interrupt_observer, NULL);
    TRY(wsync_settings_set(configured, "endpoint", order->endpoint, error));
    TRY(wsync_settings_set(configured, "device", device_name(order->device).text, error));
    return wsync_settings_set(configured, "transport", transport_name(order->kind), error);
}

static wsync_status open_handle(probe *self, wsync_settings *configured, const probe_order *order,
                                probe_answer *answer) {
    wsync_error *error = &answer->error;
    TRY(configure(self, configured, order, error));
    TRY(sample_create(&self->bytes, order->device, order->bytes, error));
    if (order->role == WSYNC_ROLE_CONSUMER) {
        TRY(wsync_consumer_open(configured, &self->consumer, error));
        return wsync_consumer_bind(self->consumer, &self->bytes.view, 1, 0, error);
    }
    TRY(wsync_producer_open(configured, &self->producer, error));
    snprintf(answer->endpoint, sizeof answer->endpoint, "%s",
             wsync_producer_endpoint(self->producer));
    return wsync_producer_register(self->producer, &self->bytes.view, 1, error);
}

static wsync_status open_end(probe *self, const probe_order *order, probe_answer *answer) {
    wsync_settings *configured = NULL;
    TRY(options_settings(self->given, order->role, &configured, &answer->error));
    wsync_status status = open_handle(self, configured, order, answer);
    wsync_settings_destroy(configured);
    return status;
}

static wsync_status publish(probe *self, probe_answer *answer) {
    wsync_publish_options chosen = WSYNC_PUBLISH_OPTIONS_INIT;
    chosen.version = ++self->version;
    wsync_report *report = NULL;
    wsync_status status = wsync_producer_publish(self->producer, &chosen, &report, &answer->error);
    if (report != NULL && report->consumer_count > 0) {
        const wsync_consumer_report *row = report->consumers[0];
        answer->was_accepted = row->transport[0] != '\0';
        if (answer->seconds == 0 || report->copying_seconds < answer->seconds) {
            answer->seconds = report->copying_seconds;
        }
        if (row->outcome == WSYNC_FAILED) {
            status = error_set(&answer->error, row->status, "%s", row->reason);
        }
    }
    wsync_report_destroy(report);
    return status;
}

static wsync_status receive(probe *self, wsync_error *error) {
    wsync_update *update = NULL;
    TRY(wsync_consumer_poll(self->consumer, WSYNC_ACCEPT_TIMEOUT, &update, error));
    return wsync_update_apply(update, NULL, error);
}

static wsync_status move(probe *self, uint64_t seed, int updates, probe_answer *answer) {
    TRY(self->producer != NULL ? sample_fill(&self->bytes, seed, &answer->error) : WSYNC_OK);
    for (int i = 0; i < updates; i++) {
        TRY(self->producer != NULL ? publish(self, answer) : receive(self, &answer->error));
    }
    return self->consumer != NULL ? sample_check(&self->bytes, seed, &answer->error) : WSYNC_OK;
}

static void close_end(probe *self) {
    wsync_consumer_close(self->consumer);
    wsync_producer_close(self->producer);
    sample_destroy(&self->bytes);
    *self = (probe){.given = self->given};
}

void probe_run(probe *self, const probe_order *order, probe_answer *answer) {
    *answer = (probe_answer){.error = WSYNC_ERROR_INIT};
    if (order->step == PROBE_OPEN) {
        answer->error.status = open_end(self, order, answer);
    } else if (order->step != PROBE_CLOSE) {
        answer->error.status =
            move(self, order->seed, order->step == PROBE_TIME ? TIMED_UPDATES : 1, answer);
    }
    /* After a failure at once, so that the other end does not wait for this one. */
    if (order->step == PROBE_CLOSE || answer->error.status != WSYNC_OK) {
        close_end(self);
    }
}

/* weightsync status: asks a live producer how its consumers stand. */
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>

#include "cli/interrupt.h"
#include "cli/options.h"
#include "cli/output.h"
#include "cli/status_formats.h"
#include "common/base/log.h"
#include "common/protocol/message.h"
#include "common/protocol/status.h"

/* A person or a scraper is waiting, and a live producer answers even in a training step. */
#define DEFAULT_TIMEOUT (5 * SECOND)
#define RETRY_INTERVAL (500 * MILLISECOND)
#define WATCH_INTERVAL (200 * MILLISECOND)

static const command_flag flags[] = {
    {"json", NULL, "print one JSON object", false},
    {"prometheus", NULL, "print Prometheus's text format", false},
    {"watch", NULL, "stay, and print the status again whenever it changes", false},
    {0},
};

static json_t *json_of_text(span text) {
    return text.size > 0 ? json_stringn(text.data, text.size) : json_null();
}

static json_t *json_of_row(const status_row *row) {
    char id[20];
    (void)snprintf(id, sizeof id, "%016" PRIx64, row->id);
    bool is_ready = span_equals(row->state, span_of_text("ready"));
    return json_pack(
        "{so ss so so so so so so so sI sf so sb sb sf}", "name", json_of_text(row->name), "id", id,
        "relay", json_of_text(row->relay), "replica", json_of_text(row->replica), "rank",
        row->replica.size > 0 ? json_integer((json_int_t)row->rank) : json_null(), "connection",
        json_of_text(row->connection), "state", json_of_text(row->state), "version",
        is_ready ? json_integer(row->version) : json_null(), "transport",
        json_of_text(row->transport), "lag_versions", (json_int_t)row->lag, "lag_seconds",
        clock_seconds(row->lag_time), "last_error", json_of_text(row->error), "answered",
        row->answered, "paused", row->paused, "paused_seconds", clock_seconds(row->paused_time));
}

static json_t *json_of_totals(const status_totals *totals) {
    json_t *syncs = json_array();
    for (size_t i = 0; i < STATUS_SYNC_BUCKETS; i++) {
        (void)json_array_append_new(syncs, json_integer((json_int_t)status_syncs_in(totals, i)));
    }
    return json_pack(
        "{s{sI sI sI sI} s{sI sI sI} s{sf sf sf} sI sI so}", "updates", "ok",
        (json_int_t)totals->ok, "degraded", (json_int_t)totals->degraded, "failed",
        (json_int_t)totals->failed, "superseded", (json_int_t)totals->superseded, "failures",
        "trainer", (json_int_t)totals->trainer_failures, "accept",
        (json_int_t)totals->accept_failures, "transfer", (json_int_t)totals->transfer_failures,
        "sync_phase_seconds", "waiting", clock_seconds(totals->waiting_time), "planning",
        clock_seconds(totals->planning_time), "copying", clock_seconds(totals->copying_time),
        "tensor_bytes", (json_int_t)totals->tensor_bytes, "wire_bytes",
        (json_int_t)totals->wire_bytes, "sync_buckets", syncs);
}

static wsync_status read_report(span rest, const char *endpoint, json_t **report,
                                wsync_error *error) {
    status_head head;
    TRY(codec_decode_next(&status_head_schema, &rest, &head, error));
    *report = json_pack("{so so so sI sI sf so s[]}", "endpoint", output_json_text(endpoint),
                        "activity", json_of_text(head.activity), "version",
                        head.versions > 0 ? json_integer(head.version) : json_null(),
                        "versions_published", (json_int_t)head.versions, "consumers_required",
                        (json_int_t)head.consumers, "seconds_since_update",
                        clock_seconds(head.totals.since_update), "totals",
                        json_of_totals(&head.totals), "consumers");
    bool is_made = *report != NULL;
    while (is_made && rest.size > 0) {
        status_row row;
        TRY(codec_decode_next(&status_row_schema, &rest, &row, error));
        is_made =
            json_array_append_new(json_object_get(*report, "consumers"), json_of_row(&row)) == 0;
    }
    return is_made ? WSYNC_OK : error_no_memory(error);
}

/* The answer is valid until the channel's next receive. */
static wsync_status await_answer(channel *connector, span question, int64_t timeout,
                                 message *answer, wsync_error *error) {
    int64_t asked_at = -RETRY_INTERVAL;
    for (int64_t deadline = clock_now() + timeout; clock_now() < deadline;) {
        TRY(interrupt_check(error));
        TRY(channel_check(connector, error));
        if (clock_now() - asked_at > RETRY_INTERVAL &&
            channel_send(connector, 0, question) == CHANNEL_SENT) {
            asked_at = clock_now();
        }
        channel_peer from = 0;
        span bytes;
        if (!channel_receive(connector, &from, &bytes)) {
            (void)poll(&(struct pollfd){channel_descriptor(connector), POLLIN, 0}, 1, 2);
        } else if (message_decode(answer, bytes, NULL) == WSYNC_OK &&
                   answer->type == MESSAGE_STATUS) {
            return WSYNC_OK;
        }
    }
    return error_set(
        error, WSYNC_ERR_TIMEOUT,
        "no producer answered on endpoint %s within %g s; give the producer's with --endpoint",
        channel_endpoint(connector), clock_seconds(timeout));
}

static wsync_status ask(channel *connector, const char *endpoint, int64_t timeout, json_t **report,
                        wsync_error *error) {
    blob question = {0};
    message answer;
    wsync_status status = message_encode(&(message){.type = MESSAGE_GET_STATUS}, &question, error);
    if (status == WSYNC_OK) {
        status = await_answer(connector, blob_span(&question), timeout, &answer, error);
    }
    if (status == WSYNC_OK) {
        status = read_report(answer.entries, endpoint, report, error);
    }
    blob_destroy(&question);
    return status;
}

static wsync_status print(const options *given, json_t *report, wsync_error *error) {
    if (options_has(given, "json")) {
        return output_json(json_incref(report), error);
    }
    (options_has(given, "prometheus") ? status_print_metrics : status_print_table)(report);
    return output_flush(error);
}

/* Prints the report unless it differs from *last only in its times, which grow by themselves. */
static wsync_status print_if_new(const options *given, json_t *report, json_t **last,
                                 wsync_error *error) {
    json_t *timeless = json_deep_copy(report);
    json_object_del(timeless, "seconds_since_update");
    if (!options_has(given, "json")) {
        json_object_del(timeless, "totals");
    }
    size_t index = 0;
    json_t *each = NULL;
    json_array_foreach(json_object_get(timeless, "consumers"), index, each) {
        json_object_del(each, "lag_seconds");
        json_object_del(each, "paused_seconds");
    }
    bool is_new = !json_equal(timeless, *last);
    json_decref(*last);
    *last = timeless;
    return is_new ? print(given, report, error) : WSYNC_OK;
}

/* A producer that was stopped answers all the questions that it has missed at once. */
static void discard_answers(channel *connector) {
    channel_peer from = 0;
    span bytes;
    while (channel_receive(connector, &from, &bytes)) {
    }
}

/* It outlasts its producer, and finds the next one on the endpoint. */
static wsync_status watch(const options *given, channel *connector, const char *endpoint,
                          int64_t timeout, wsync_error *error) {
    json_t *last = NULL;
    bool is_absent = false;
    wsync_status status = WSYNC_OK;
    while (status == WSYNC_OK) {
        json_t *report = NULL;
        discard_answers(connector);
        status = ask(connector, endpoint, timeout, &report, error);
        if (status == WSYNC_OK) {
            is_absent = false;
            status = print_if_new(given, report, &last, error);
        } else if (status == WSYNC_ERR_TIMEOUT) {
            if (!is_absent) {
                log_write(WSYNC_LOG_WARNING, "%s; still watching", error->message);
            }
            is_absent = true;
            json_decref(last);
            last = NULL;
            status = WSYNC_OK;
        }
        json_decref(report);
        clock_sleep(status == WSYNC_OK ? WATCH_INTERVAL : 0);
    }
    json_decref(last);
    return interrupt_requested() ? WSYNC_OK : status;
}

static wsync_status show(const options *given, const settings *values, wsync_error *error) {
    int64_t timeout = options_has(given, "timeout") ? values->timeout : DEFAULT_TIMEOUT;
    channel *connector = NULL;
    TRY(channel_connect(values, "sync", &connector, error));
    json_t *report = NULL;
    wsync_status status = options_has(given, "watch")
                              ? watch(given, connector, values->endpoint, timeout, error)
                              : ask(connector, values->endpoint, timeout, &report, error);
    channel_close(connector);
    if (status == WSYNC_OK && report != NULL) {
        status = print(given, report, error);
    }
    json_decref(report);
    return status;
}

static wsync_status run_status(const options *given, wsync_error *error) {
    if (options_has(given, "json") && options_has(given, "prometheus")) {
        return error_usage(error, "choose one of --json and --prometheus");
    }
    if (options_has(given, "watch") && options_has(given, "prometheus")) {
        return error_usage(error, "Prometheus reads each metric once, so --watch cannot go with "
                                  "--prometheus; run the command from a timer");
    }
    wsync_settings *source = NULL;
    TRY(options_settings(given, WSYNC_ROLE_CONSUMER, &source, error));
    wsync_status status = show(given, settings_values(source), error);
    wsync_settings_destroy(source);
    return status;
}

const command status_command = {
    .name = "status",
    .summary = "Ask a live producer for each consumer's version, state, lag and last error",
    .flags = flags,
    .takes_settings = true,
    .run = run_status,
};

#include "cli/status_formats.h"

#include <stdio.h>

#include "cli/output.h"
#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/protocol/status.h"

static const char *text_at(const json_t *object, const char *key, const char *otherwise) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : otherwise;
}

static json_int_t integer_at(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

typedef struct cell {
    char text[64];
} cell;

static cell version_of(const json_t *object) {
    cell shown = {"-"};
    if (json_is_integer(json_object_get(object, "version"))) {
        (void)snprintf(shown.text, sizeof shown.text, "%lld", integer_at(object, "version"));
    }
    return shown;
}

static cell lag_of(const json_t *consumer) {
    cell shown = {"0"};
    if (integer_at(consumer, "lag_versions") > 0) {
        (void)snprintf(shown.text, sizeof shown.text, "%lld (%.1f s)",
                       integer_at(consumer, "lag_versions"),
                       json_real_value(json_object_get(consumer, "lag_seconds")));
    }
    return shown;
}

/* What a consumer that is out of touch last said may no longer hold. */
static cell state_of(const json_t *consumer) {
    const char *connection = text_at(consumer, "connection", "");
    bool is_connected = strcmp(connection, "connected") == 0;
    const char *state = is_connected ? text_at(consumer, "state", "") : connection;
    bool is_paused = is_connected && json_is_true(json_object_get(consumer, "paused"));
    cell shown = {"paused"};
    if (!is_paused || strcmp(state, "ready") != 0) {
        (void)snprintf(shown.text, sizeof shown.text, "%s%s", is_paused ? "paused," : "", state);
    }
    return shown;
}

/* Only its relay knows the transport of a consumer that is behind one. */
static cell transport_of(const json_t *consumer) {
    const char *relay = text_at(consumer, "relay", NULL);
    cell shown = {"via "};
    size_t used = relay != NULL ? strlen(shown.text) : 0;
    const char *text = relay != NULL ? relay : text_at(consumer, "transport", "-");
    text_copy(shown.text + used, sizeof shown.text - used, text, strlen(text));
    return shown;
}

/* Those behind a relay do not count towards the number that is required. */
static bool is_direct(const json_t *consumer) {
    return text_at(consumer, "relay", NULL) == NULL;
}

void status_print_table(const json_t *report) {
    const json_t *consumers = json_object_get(report, "consumers");
    size_t index = 0;
    const json_t *each = NULL;
    size_t direct = 0;
    size_t width = strlen("CONSUMER");
    size_t state_width = strlen("updating");
    size_t transport_width = strlen("cuda-direct");
    json_array_foreach(consumers, index, each) {
        direct += is_direct(each);
        width = LARGER(width, strlen(text_at(each, "name", "")));
        state_width = LARGER(state_width, strlen(state_of(each).text));
        transport_width = LARGER(transport_width, strlen(transport_of(each).text));
    }
    cell relayed = {""};
    if (direct < json_array_size(consumers)) {
        (void)snprintf(relayed.text, sizeof relayed.text, ", and %zu behind relays",
                       json_array_size(consumers) - direct);
    }
    output_line("endpoint %s: %s, newest version %s, %zu consumers (%lld required)%s",
                text_at(report, "endpoint", ""), text_at(report, "activity", ""),
                version_of(report).text, direct, integer_at(report, "consumers_required"),
                relayed.text);
#define ROW "%-*s  %-*s  %-8s  %-*s  %-14s  %s"
    if (json_array_size(consumers) > 0) {
        output_line(ROW, (int)width, "CONSUMER", (int)state_width, "STATE", "VERSION",
                    (int)transport_width, "TRANSPORT", "LAG", "LAST ERROR");
    }
    json_array_foreach(consumers, index, each) {
        output_line(ROW, (int)width, text_at(each, "name", "-"), (int)state_width,
                    state_of(each).text, version_of(each).text, (int)transport_width,
                    transport_of(each).text, lag_of(each).text, text_at(each, "last_error", "-"));
    }
}

static void print_label(const char *before, const char *key, const char *value) {
    printf("%s%s=\"", before, key);
    for (; *value != '\0'; value++) {
        if (*value == '\\' || *value == '"' || *value == '\n') {
            putchar('\\');
        }
        putchar(*value == '\n' ? 'n' : *value);
    }
    putchar('"');
}

typedef struct metric {
    const char *name;
    const char *help;
    const char *key;       /* of its value; NULL for 1 */
    const char *labels[5]; /* keys of further labels */
} metric;

static const metric producer_metrics[] = {
    {"version", "The newest version published", "version", {NULL}},
    {"versions_published", "Versions since the producer started", "versions_published", {NULL}},
    {"consumers_required", "Commits that an update needs", "consumers_required", {NULL}},
};

/* Their keys are in the totals. One with a label is an object there, with a key for each value. */
static const metric counters[] = {
    {"updates_total", "Updates, by how they ended", "updates", {"result"}},
    {"failures_total", "Failures, by the step that failed", "failures", {"step"}},
    {"sync_phase_seconds_total", "The parts of the syncs", "sync_phase_seconds", {"phase"}},
    {"tensor_bytes_total",
     "The size of the updates that reached a consumer",
     "tensor_bytes",
     {NULL}},
    {"wire_bytes_total", "Bytes sent, also in updates that failed", "wire_bytes", {NULL}},
};

static const metric consumer_metrics[] = {
    {"consumer_info", "How it stands", NULL, {"connection", "state", "transport", "replica"}},
    {"consumer_version",
     "The version that it serves; absent unless it is ready",
     "version",
     {NULL}},
    {"consumer_lag_versions", "Versions published since its own", "lag_versions", {NULL}},
    {"consumer_lag_seconds", "Time since the first version that it lacks", "lag_seconds", {NULL}},
    {"consumer_paused_seconds", "Time since its engine was paused, or 0", "paused_seconds", {NULL}},
    {"consumer_last_error", "Why it last missed an update", NULL, {"last_error"}},
};

static void print_heading(const metric *shown, const char *type) {
    printf("# HELP weightsync_%s %s.\n# TYPE weightsync_%s %s\n", shown->name, shown->help,
           shown->name, type);
}

/* A sample of the producer's own. `label` is NULL if it has none but the endpoint. */
static void print_own(const json_t *report, const char *name, const char *label, const char *text,
                      double value) {
    printf("weightsync_%s", name);
    print_label("{", "endpoint", text_at(report, "endpoint", ""));
    if (label != NULL) {
        print_label(",", label, text);
    }
    printf("} %.16g\n", value);
}

/* A sample whose value or first label is null is left out. */
static void print_sample(const metric *shown, const json_t *report, const json_t *subject) {
    const json_t *value = json_object_get(subject, shown->key ? shown->key : shown->labels[0]);
    if (json_is_null(value)) {
        return;
    }
    printf("weightsync_%s", shown->name);
    print_label("{", "endpoint", text_at(report, "endpoint", ""));
    if (subject != report) {
        print_label(",", "consumer", text_at(subject, "name", ""));
        print_label(",", "id", text_at(subject, "id", ""));
    }
    for (const char *const *label = shown->labels; *label; label++) {
        print_label(",", *label, text_at(subject, *label, ""));
    }
    if (json_is_real(value)) {
        printf("} %.3f\n", json_real_value(value));
    } else {
        printf("} %lld\n", shown->key ? json_integer_value(value) : 1);
    }
}

static void print_counts(const json_t *report) {
    static const char *const connections[] = {"connected", "silent", "lost"};
    print_heading(&(metric){.name = "consumers", .help = "How many the producer serves itself"},
                  "gauge");
    for (size_t i = 0; i < COUNT_OF(connections); i++) {
        size_t count = 0;
        size_t index = 0;
        const json_t *each = NULL;
        json_array_foreach(json_object_get(report, "consumers"), index, each) {
            count +=
                is_direct(each) && strcmp(text_at(each, "connection", ""), connections[i]) == 0;
        }
        print_own(report, "consumers", "connection", connections[i], (double)count);
    }
}

static void print_counter(const metric *shown, const json_t *report) {
    json_t *counted = json_object_get(json_object_get(report, "totals"), shown->key);
    print_heading(shown, "counter");
    if (shown->labels[0] == NULL) {
        print_own(report, shown->name, NULL, NULL, json_number_value(counted));
        return;
    }
    const char *text = NULL;
    const json_t *value = NULL;
    json_object_foreach(counted, text, value) {
        print_own(report, shown->name, shown->labels[0], text, json_number_value(value));
    }
}

static void print_sync_times(const json_t *report) {
    const json_t *totals = json_object_get(report, "totals");
    print_heading(&(metric){.name = "sync_seconds",
                            .help = "The transfer of each update that reached a consumer"},
                  "histogram");
    double count = 0;
    for (size_t i = 0; i < STATUS_SYNC_BUCKETS; i++) {
        cell bound = {"+Inf"};
        if (i < COUNT_OF(status_sync_bounds)) {
            /* As Python's client writes it, so that the buckets of both can be summed. */
            double seconds = status_sync_bounds[i];
            (void)snprintf(bound.text, sizeof bound.text, seconds < 1 ? "%g" : "%.1f", seconds);
        }
        count += json_number_value(json_array_get(json_object_get(totals, "sync_buckets"), i));
        print_own(report, "sync_seconds_bucket", "le", bound.text, count);
    }
    double sum = 0;
    const char *phase = NULL;
    const json_t *part = NULL;
    json_object_foreach(json_object_get(totals, "sync_phase_seconds"), phase, part) {
        sum += json_number_value(part);
    }
    print_own(report, "sync_seconds_count", NULL, NULL, count);
    print_own(report, "sync_seconds_sum", NULL, NULL, sum);
}

static void print_last_update(const json_t *report) {
    static const metric shown = {
        .name = "last_update_timestamp_seconds",
        .help = "When an update last succeeded, or before that when the producer opened"};
    struct timespec now;
    (void)clock_gettime(CLOCK_REALTIME, &now);
    print_heading(&shown, "gauge");
    print_own(report, shown.name, NULL, NULL,
              (double)now.tv_sec + clock_seconds(now.tv_nsec) -
                  json_number_value(json_object_get(report, "seconds_since_update")));
}

void status_print_metrics(const json_t *report) {
    for (size_t i = 0; i < COUNT_OF(counters); i++) {
        print_counter(&counters[i], report);
    }
    print_sync_times(report);
    print_last_update(report);
    print_counts(report);
    for (size_t i = 0; i < COUNT_OF(producer_metrics); i++) {
        print_heading(&producer_metrics[i], "gauge");
        print_sample(&producer_metrics[i], report, report);
    }
    for (size_t i = 0; i < COUNT_OF(consumer_metrics); i++) {
        print_heading(&consumer_metrics[i], "gauge");
        size_t index = 0;
        const json_t *each = NULL;
        json_array_foreach(json_object_get(report, "consumers"), index, each) {
            print_sample(&consumer_metrics[i], report, each);
        }
    }
}

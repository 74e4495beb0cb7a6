#include "cli/status_formats.h"

#include <stdio.h>

#include "cli/output.h"
#include "common/base/memory.h"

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

void status_print_table(const json_t *report) {
    const json_t *consumers = json_object_get(report, "consumers");
    output_line("endpoint %s: %s, newest version %s, %zu consumers (%lld required)",
                text_at(report, "endpoint", ""), text_at(report, "activity", ""),
                version_of(report).text, json_array_size(consumers),
                integer_at(report, "consumers_required"));
    size_t index = 0;
    const json_t *each = NULL;
    size_t width = strlen("CONSUMER");
    size_t state_width = strlen("updating");
    json_array_foreach(consumers, index, each) {
        width = LARGER(width, strlen(text_at(each, "name", "")));
        state_width = LARGER(state_width, strlen(state_of(each).text));
    }
#define ROW "%-*s  %-*s  %-8s  %-11s  %-14s  %s"
    if (json_array_size(consumers) > 0) {
        output_line(ROW, (int)width, "CONSUMER", (int)state_width, "STATE", "VERSION", "TRANSPORT",
                    "LAG", "LAST ERROR");
    }
    json_array_foreach(consumers, index, each) {
        output_line(ROW, (int)width, text_at(each, "name", "-"), (int)state_width,
                    state_of(each).text, version_of(each).text, text_at(each, "transport", "-"),
                    lag_of(each).text, text_at(each, "last_error", "-"));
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

static void print_heading(const metric *shown) {
    printf("# HELP weightsync_%s %s.\n# TYPE weightsync_%s gauge\n", shown->name, shown->help,
           shown->name);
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
    print_heading(&(metric){.name = "consumers", .help = "How many the producer knows"});
    for (size_t i = 0; i < COUNT_OF(connections); i++) {
        size_t count = 0;
        size_t index = 0;
        const json_t *each = NULL;
        json_array_foreach(json_object_get(report, "consumers"), index, each) {
            count += strcmp(text_at(each, "connection", ""), connections[i]) == 0;
        }
        print_label("weightsync_consumers{", "endpoint", text_at(report, "endpoint", ""));
        print_label(",", "connection", connections[i]);
        printf("} %zu\n", count);
    }
}

void status_print_metrics(const json_t *report) {
    print_counts(report);
    for (size_t i = 0; i < COUNT_OF(producer_metrics); i++) {
        print_heading(&producer_metrics[i]);
        print_sample(&producer_metrics[i], report, report);
    }
    for (size_t i = 0; i < COUNT_OF(consumer_metrics); i++) {
        print_heading(&consumer_metrics[i]);
        size_t index = 0;
        const json_t *each = NULL;
        json_array_foreach(json_object_get(report, "consumers"), index, each) {
            print_sample(&consumer_metrics[i], report, each);
        }
    }
}

/* weightsync produce: serves a checkpoint on disk, or each one that a trainer saves. */
#include <inttypes.h>

#include "checkpoint/watch.h"
#include "cli/interrupt.h"
#include "cli/options.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "cli/report_formats.h"
#include "common/base/log.h"

#define WATCH_INTERVAL (20 * MILLISECOND)

static const command_flag flags[] = {
    {"model", "PATH", "a safetensors file, an index of shards, or a model folder", true},
    {"watch", NULL, "stay, and publish each new checkpoint that appears at PATH", false},
    {"version", "N", "the version to publish as; with --watch, the first one (1)", false},
    {"json", NULL, "print one JSON object for each update", false},
    {0},
};

typedef struct server {
    wsync_producer *producer;
    progress_bar bar;
    bool json;
    watch *watcher;   /* NULL without --watch */
    checkpoint *next; /* found, and not yet published */
    int64_t next_version;
    bool catches_up; /* the update is for consumers that lack the last checkpoint */
} server;

static wsync_status print_json(const wsync_report *report, const char *path, bool succeeded,
                               bool is_late, wsync_error *error) {
    return report_print_json(report,
                             json_pack("{sI so sb sb}", "version", (json_int_t)report->version,
                                       "model", output_json_text(path), "ok", succeeded, "late",
                                       is_late),
                             error);
}

static bool has_next(void *context) {
    const server *self = context;
    return self->next != NULL;
}

static wsync_status publish(server *self, checkpoint *model, int64_t version, wsync_error *error) {
    wsync_publish_options publishing = WSYNC_PUBLISH_OPTIONS_INIT;
    publishing.version = version;
    tensor_file reader = checkpoint_reader(model);
    wsync_report *report = NULL;
    self->bar.moving_since = 0;
    offer_policy policy = {self->catches_up, self->catches_up ? has_next : NULL, self};
    wsync_status status = producer_publish_file(self->producer, model->views, model->count, &reader,
                                                &publishing, policy, &report, error);
    bool is_worth_printing =
        report && (!self->catches_up || report->committed + report->staged > 0);
    if (is_worth_printing && self->json && status != WSYNC_ERR_CANCELLED) {
        wsync_status printed =
            print_json(report, model->path, status == WSYNC_OK, self->catches_up, error);
        status = status == WSYNC_OK ? printed : status;
    } else if (is_worth_printing && status == WSYNC_OK) {
        report_print_text(report);
    }
    wsync_report_destroy(report);
    return status;
}

/* Cancels an offer that nobody has begun to read, if there is a newer checkpoint. */
static bool observe(void *context, const wsync_progress *progress) {
    server *self = context;
    if (self->watcher && !progress->transferring) {
        if (!self->next && watch_poll(self->watcher, clock_now(), &self->next, &self->next_version,
                                      NULL) != WSYNC_OK) {
            return false;
        }
        /* A catch-up is not cancelled here: the producer withdraws it when has_next says so. */
        if (self->next ? !self->catches_up : watch_is_stale(self->watcher)) {
            return false;
        }
    }
    return progress_observer(&self->bar, progress);
}

static wsync_status publish_next(server *self, wsync_error *error) {
    checkpoint *model = self->next;
    int64_t version = self->next_version;
    self->next = NULL;
    wsync_status status = publish(self, model, version, error);
    checkpoint_close(model);
    if (status == WSYNC_OK || interrupt_requested()) {
        return output_flush(error);
    }
    if (status == WSYNC_ERR_DEVICE) {
        return status; /* this process's own GPU, which no retry brings back */
    }
    if (status != WSYNC_ERR_CANCELLED) {
        log_write(WSYNC_LOG_WARNING, "version %" PRId64 " was not delivered: %s", version,
                  error->message);
    }
    if (!self->next) {
        watch_retry(self->watcher, clock_now());
    }
    return output_flush(error);
}

static wsync_status catch_up(server *self, wsync_error *error) {
    int64_t version = 0;
    checkpoint *model = producer_has_consumer_behind(self->producer)
                            ? watch_reopen(self->watcher, clock_now(), &version)
                            : NULL;
    if (!model) {
        return WSYNC_OK;
    }
    self->catches_up = true;
    wsync_status status = publish(self, model, version, error);
    self->catches_up = false;
    checkpoint_close(model);
    if (status == WSYNC_ERR_DEVICE) {
        return status;
    }
    if (status != WSYNC_OK && status != WSYNC_ERR_CANCELLED) {
        log_write(WSYNC_LOG_WARNING, "version %" PRId64 " could not be served again: %s", version,
                  error->message);
    }
    return output_flush(error);
}

static wsync_status follow(server *self, wsync_error *error) {
    while (!interrupt_requested()) {
        if (!self->next) {
            TRY(watch_poll(self->watcher, clock_now(), &self->next, &self->next_version, error));
        }
        if (self->next) {
            TRY(publish_next(self, error));
        } else {
            output_status("waiting for a new checkpoint");
            clock_sleep(WATCH_INTERVAL);
            TRY(catch_up(self, error));
        }
    }
    return WSYNC_OK;
}

static wsync_status serve(server *self, const options *given, wsync_settings *configured,
                          wsync_error *error) {
    const char *path = options_text(given, "model");
    int64_t version = 1;
    TRY(options_integer(given, "version", INT64_MIN, INT64_MAX, &version, error));
    TRY(options_has(given, "watch") ? watch_create(path, version, &self->watcher, error)
                                    : checkpoint_open(path, &self->next, error));
    wsync_settings_set_observer(configured, observe, self);
    TRY(wsync_producer_open(configured, &self->producer, error));
    log_write(WSYNC_LOG_INFO, "%s %s on endpoint %s", self->watcher ? "watching" : "serving", path,
              wsync_producer_endpoint(self->producer));
    return self->watcher ? follow(self, error) : publish(self, self->next, version, error);
}

static wsync_status run_produce(const options *given, wsync_error *error) {
    wsync_settings *configured = NULL;
    TRY(options_settings(given, WSYNC_ROLE_PRODUCER, &configured, error));
    options_warn_of_unread(given, WSYNC_ROLE_PRODUCER);
    server self = {.bar = {.waiting = "waiting for consumers", .moving = "sending"},
                   .json = options_has(given, "json")};
    wsync_status status = serve(&self, given, configured, error);
    wsync_producer_close(self.producer);
    checkpoint_close(self.next);
    watch_destroy(self.watcher);
    wsync_settings_destroy(configured);
    return status;
}

const command produce_command = {
    .name = "produce",
    .summary = "Serve a safetensors file or a model folder to consumers",
    .flags = flags,
    .takes_settings = true,
    .run = run_produce,
};

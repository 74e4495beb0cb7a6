/* weightsync consume: writes what a producer sends to a safetensors file. */
#include <inttypes.h>

#include "checkpoint/file_sink.h"
#include "cli/interrupt.h"
#include "cli/options.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/size_label.h"
#include "common/settings/settings.h"
#include "consumer/byte_reading.h"

#define REOFFER_POLL_SECONDS 0.05

static const command_flag flags[] = {
    {"output", "FILE", "the safetensors file to replace after each update", true},
    {"updates", "N", "how many updates to take; 0 stays until interrupted (1)", false},
    {"json", NULL, "print one JSON object for each update", false},
    {0},
};

typedef struct receiver {
    wsync_consumer *consumer;
    file_sink *sink;
    const char *path;
    progress_bar bar;
    int64_t wanted; /* updates; 0 for no end */
    int64_t written;
    int64_t accept_timeout;
    bool json;
} receiver;

static wsync_status print_update(const receiver *self, int64_t version, const file_summary *summary,
                                 double seconds, wsync_error *error) {
    const char *transport = wsync_consumer_transport(self->consumer);
    if (self->json) {
        return output_json(json_pack("{sI so sI sI ss sf}", "version", (json_int_t)version,
                                     "output", output_json_text(self->path), "tensors",
                                     (json_int_t)summary->tensors, "bytes",
                                     (json_int_t)summary->bytes, "transport", transport, "seconds",
                                     seconds),
                           error);
    }
    output_line("version %" PRId64 ": wrote %zu tensors (%s) to %s over %s in %.3f s", version,
                summary->tensors, size_label_of((double)summary->bytes).text, self->path, transport,
                seconds);
    return output_flush(error);
}

/* A producer that withdraws an offer but stays connected is about to make a newer one, so wait for
 * that. If none comes, this gives the failure that is already in `error`. The caller's next poll
 * finds the offer that this one found. */
static wsync_status await_newer_offer(receiver *self, const wsync_update *failed,
                                      wsync_error *error) {
    int64_t deadline = clock_now() + self->accept_timeout;
    wsync_update *next = NULL;
    while (!next && update_is_withdrawn(failed) && clock_now() < deadline) {
        TRY(wsync_consumer_poll(self->consumer, REOFFER_POLL_SECONDS, &next, error));
    }
    return next ? WSYNC_OK : error->status;
}

static wsync_status take_update(receiver *self, wsync_error *error) {
    wsync_update *update = NULL;
    double timeout = self->wanted == 0 ? clock_seconds(LONGEST_DURATION) : WSYNC_ACCEPT_TIMEOUT;
    TRY(wsync_consumer_poll(self->consumer, timeout, &update, error));
    if (!update) {
        return WSYNC_OK;
    }
    int64_t version = wsync_update_version(update);
    int64_t started_at = clock_now();
    self->bar.moving_since = 0;
    file_summary summary;
    wsync_status status = file_sink_write(self->sink, update, &summary, error);
    if (status == WSYNC_OK) {
        self->written++;
        return print_update(self, version, &summary, clock_seconds(clock_now() - started_at),
                            error);
    }
    error_add_context(error, "version %" PRId64 " was not written", version);
    if (self->wanted == 1 && status == WSYNC_ERR_ABORTED) {
        TRY(await_newer_offer(self, update, error));
    } else if (self->wanted == 1 || (status != WSYNC_ERR_ABORTED && status != WSYNC_ERR_PEER &&
                                     status != WSYNC_ERR_TIMEOUT)) {
        return status;
    }
    log_write(WSYNC_LOG_WARNING, "%s", error->message);
    return WSYNC_OK;
}

static wsync_status receive(receiver *self, const options *given, wsync_settings *configured,
                            wsync_error *error) {
    TRY(options_integer(given, "updates", 0, INT64_MAX, &self->wanted, error));
    TRY(file_sink_open(self->path, &self->sink, error));
    wsync_settings_set_observer(configured, progress_observer, &self->bar);
    TRY(wsync_consumer_open(configured, &self->consumer, error));
    while (self->wanted == 0 || self->written < self->wanted) {
        TRY(interrupt_check(error));
        TRY(take_update(self, error));
    }
    return WSYNC_OK;
}

static wsync_status run_consume(const options *given, wsync_error *error) {
    wsync_settings *configured = NULL;
    TRY(options_settings(given, WSYNC_ROLE_CONSUMER, &configured, error));
    options_warn_of_unread(given, WSYNC_ROLE_CONSUMER);
    receiver self = {.path = options_text(given, "output"),
                     .bar = {.waiting = "waiting for an update", .moving = "receiving"},
                     .wanted = 1,
                     .accept_timeout = settings_values(configured)->accept_timeout,
                     .json = options_has(given, "json")};
    wsync_status status = receive(&self, given, configured, error);
    wsync_consumer_close(self.consumer);
    file_sink_close(self.sink);
    wsync_settings_destroy(configured);
    return self.wanted == 0 && status == WSYNC_ERR_CANCELLED ? WSYNC_OK : status;
}

const command consume_command = {
    .name = "consume",
    .summary = "Write what a producer sends to a safetensors file",
    .flags = flags,
    .takes_settings = true,
    .run = run_consume,
};

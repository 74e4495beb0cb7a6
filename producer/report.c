/* What became of an update, as the caller's report and as the text of its failure. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "producer/producer.h"

/* A report is one allocation: itself, the pointers to its rows, and the rows. */
typedef struct row {
    wsync_consumer_report shown;
    char name[SETTINGS_NAME_BYTES];
    wsync_error failure;
    wsync_error passed_over;
} row;

void wsync_report_destroy(wsync_report *report) {
    free(report);
}

static void fill_row(row *self, const peer *member) {
    bool committed = member->phase == PEER_COMMITTED;
    memcpy(self->name, member->name, sizeof(self->name));
    self->failure = member->failure;
    self->passed_over = member->passed_over;
    self->shown = (wsync_consumer_report){
        .struct_size = sizeof(self->shown),
        .name = self->name,
        .outcome = committed                    ? WSYNC_COMMITTED
                   : member->phase == PEER_BUSY ? WSYNC_BUSY
                                                : WSYNC_FAILED,
        .status = committed ? WSYNC_OK : self->failure.status,
        .reason = committed ? "" : self->failure.message,
        .transport = member->transport != TRANSPORT_AUTO ? transport_name(member->transport) : "",
        .passed_over = self->passed_over.message};
}

static uint64_t wire_bytes(const wsync_producer *self) {
    uint64_t total = 0;
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        uint64_t announced =
            self->machine.lanes[kind].announced * self->lanes[kind].route.chunk_bytes;
        total += SMALLER(announced, self->update.tensors->bytes);
    }
    return total;
}

/* NULL if memory runs out. */
static wsync_report *make_report(const wsync_producer *self) {
    const producer_machine *machine = &self->machine;
    const sending *update = &self->update;
    size_t most = machine->peer_count;
    wsync_report *report = malloc(sizeof(*report) + most * (sizeof(void *) + sizeof(row)));
    if (report == NULL) {
        return NULL;
    }
    const wsync_consumer_report **shown = (const wsync_consumer_report **)(report + 1);
    row *rows = (row *)(shown + most);
    int64_t duration = clock_now() - update->started_at;
    *report = (wsync_report){.struct_size = sizeof(*report),
                             .version = update->options.version,
                             .tensors = update->tensors->count,
                             .bytes = update->tensors->bytes,
                             .wire_bytes = wire_bytes(self),
                             .seconds = clock_seconds(duration),
                             .waiting_seconds = clock_seconds(update->waiting),
                             .planning_seconds = clock_seconds(update->planning),
                             .copying_seconds =
                                 clock_seconds(duration - update->waiting - update->planning),
                             .consumers = shown};
    for (size_t i = 0; i < most; i++) {
        if (machine->peers[i].phase != PEER_IDLE) {
            row *next = &rows[report->consumer_count];
            fill_row(next, &machine->peers[i]);
            shown[report->consumer_count++] = &next->shown;
            report->committed += next->shown.outcome == WSYNC_COMMITTED;
        }
    }
    return report;
}

/* A consumer's failure keeps its kind only where that also describes the producer's position. */
static wsync_status status_of(const wsync_report *report) {
    for (size_t i = 0; i < report->consumer_count; i++) {
        wsync_status status = report->consumers[i]->status;
        if (report->consumers[i]->outcome == WSYNC_FAILED) {
            bool is_shared = status == WSYNC_ERR_MISMATCH || status == WSYNC_ERR_TRANSPORT ||
                             status == WSYNC_ERR_CORRUPT || status == WSYNC_ERR_TIMEOUT;
            return is_shared ? status : WSYNC_ERR_PEER;
        }
    }
    return WSYNC_ERR_TIMEOUT;
}

static void explain(const wsync_producer *self, const wsync_report *report, wsync_error *error) {
    const settings *values = &self->party.values;
    const char *endpoint = wsync_producer_endpoint(self);
    if (report->consumer_count == 0) {
        error_write(error, WSYNC_ERR_TIMEOUT, "no consumer connected to endpoint %s within %g s",
                    endpoint, clock_seconds(values->accept_timeout));
        return;
    }
    wsync_status status = status_of(report);
    error_write(error, status,
                "%zu of %" PRIu32 " consumers committed version %" PRId64 " on endpoint %s",
                report->committed, values->consumers, report->version, endpoint);
    if (report->consumer_count < values->consumers) {
        error_write(error, status, "%s; only %zu connected within %g s", error->message,
                    report->consumer_count, clock_seconds(values->accept_timeout));
    }
    for (size_t i = 0; i < report->consumer_count; i++) {
        const wsync_consumer_report *named = report->consumers[i];
        if (named->outcome != WSYNC_COMMITTED) {
            error_write(error, status, "%s; consumer %s: %s", error->message, named->name,
                        named->reason);
        }
    }
}

void producer_report(wsync_producer *self) {
    sending *update = &self->update;
    const wsync_report *report = update->report = make_report(self);
    if (update->failure.status != WSYNC_OK) {
        return;
    }
    if (report == NULL) {
        (void)error_no_memory(&update->failure);
        return;
    }
    if (report->committed < self->party.values.consumers) {
        explain(self, report, &update->failure);
        return;
    }
    for (size_t i = 0; i < report->consumer_count; i++) {
        const wsync_consumer_report *named = report->consumers[i];
        if (named->outcome != WSYNC_COMMITTED) {
            log_write(named->outcome == WSYNC_BUSY ? WSYNC_LOG_INFO : WSYNC_LOG_WARNING,
                      "consumer %s did not commit version %" PRId64 ": %s", named->name,
                      report->version, named->reason);
        }
    }
}

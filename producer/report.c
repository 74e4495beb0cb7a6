#include "producer/report.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "producer/send/deltas.h"
#include "producer/send/lanes.h"

/* A report is one allocation: itself, the pointers to its rows, and the rows. */
typedef struct row {
    wsync_consumer_report shown;
    char name[SETTINGS_NAME_BYTES];
    wsync_error failure;
    wsync_error passed_over;
    char why_full[sizeof(((peer *)NULL)->why_full)];
    wsync_error why_loader;
} row;

wsync_report *report_create(size_t most) {
    wsync_report *self = malloc(sizeof(*self) + most * (sizeof(void *) + sizeof(row)));
    if (self != NULL) {
        const wsync_consumer_report **shown = (const wsync_consumer_report **)(self + 1);
        *self = (wsync_report){.struct_size = sizeof(*self), .consumers = shown};
        for (size_t i = 0; i < most; i++) {
            shown[i] = &((row *)(shown + most))[i].shown;
        }
    }
    return self;
}

void wsync_report_destroy(wsync_report *report) {
    free(report);
}

static const char *copy_text(char *target, size_t capacity, span text) {
    (void)snprintf(target, capacity, "%.*s", (int)SMALLER(text.size, capacity),
                   text.size > 0 ? text.data : "");
    return target;
}

void report_add(wsync_report *self, wsync_consumer_report shown, report_texts texts) {
    row *added = (row *)self->consumers[self->consumer_count++];
    shown.struct_size = sizeof(shown);
    shown.name = copy_text(added->name, sizeof(added->name), texts.name);
    shown.reason = copy_text(added->failure.message, sizeof(added->failure.message), texts.reason);
    shown.passed_over = copy_text(added->passed_over.message, sizeof(added->passed_over.message),
                                  texts.passed_over);
    shown.why_full = copy_text(added->why_full, sizeof(added->why_full), texts.why_full);
    shown.why_loader =
        copy_text(added->why_loader.message, sizeof(added->why_loader.message), texts.why_loader);
    added->shown = shown;
    self->committed += shown.outcome == WSYNC_COMMITTED;
    self->staged += shown.outcome == WSYNC_STAGED;
}

static void add_peer(wsync_report *report, const peer *member) {
    bool committed = member->phase == PEER_COMMITTED;
    wsync_consumer_report shown = {
        .outcome = committed ? (member->is_staged ? WSYNC_STAGED : WSYNC_COMMITTED)
                   : member->phase == PEER_BUSY ? WSYNC_BUSY
                                                : WSYNC_FAILED,
        .status = committed ? WSYNC_OK : member->failure.status,
        .transport = member->transport != TRANSPORT_AUTO ? transport_name(member->transport) : "",
        .bytes = member->bytes,
        .loader_tensors = member->loader_tensors};
    report_add(report, shown,
               (report_texts){.name = span_of_text(member->name),
                              .reason = span_of_text(committed ? "" : member->failure.message),
                              .passed_over = span_of_text(member->passed_over.message),
                              .why_full = span_of_text(member->why_full),
                              .why_loader = span_of_text(member->why_loader.message)});
}

static uint64_t bytes_in(const wsync_producer *self, size_t index, uint64_t chunks) {
    const lane *carrier = self->lanes[index];
    return SMALLER(chunks * ring_chunk_bytes(carrier->route.ring),
                   lanes_stream(self, carrier)->bytes);
}

/* Where a ring is mapped, its readers share its bytes; so do those of a broadcast. Only a consumer
 * knows how much of mapped memory it reads. */
void report_count_bytes(wsync_producer *self) {
    producer_machine *machine = &self->machine;
    uint64_t direct = 0;
    uint64_t total = 0;
    for (peer *next = machine->peers; next < machine->peers + machine->peer_count; next++) {
        if (next->is_settled) {
            continue;
        }
        uint64_t read =
            next->transport != TRANSPORT_AUTO ? bytes_in(self, next->lane, next->acked) : 0;
        bool is_direct = next->transport == TRANSPORT_CUDA_DIRECT;
        bool is_mapped = next->transport != TRANSPORT_AUTO && self->update.listed != NULL &&
                         transport_ops_of(next->transport)->sender == NULL;
        next->bytes = is_mapped && !is_direct ? SMALLER(next->bytes, read)
                      : is_direct && read > 0 ? next->bytes
                                              : read;
        deltas_account(self, next);
        direct += is_direct ? next->bytes : 0;
        total += next->transport == TRANSPORT_TCP ? next->bytes : 0;
    }
    for (size_t i = 0; i < machine->lane_count; i++) {
        uint64_t announced = bytes_in(self, i, machine->lanes[i].announced);
        transport_kind kind = self->lanes[i]->kind;
        total += kind == TRANSPORT_CUDA_DIRECT ? SMALLER(announced, direct)
                 : kind == TRANSPORT_TCP       ? 0
                                               : announced;
    }
    self->update.wire_bytes = total;
}

/* NULL if memory runs out. */
static wsync_report *make_report(const wsync_producer *self) {
    const producer_machine *machine = &self->machine;
    const sending *update = &self->update;
    wsync_report *report = report_create(machine->peer_count);
    if (report == NULL) {
        return NULL;
    }
    int64_t duration = clock_now() - update->started_at;
    report->version = update->options.version;
    report->tensors = producer_all_tensors(self)->count;
    report->bytes = producer_all_tensors(self)->bytes;
    report->wire_bytes = update->earlier_wire_bytes + update->wire_bytes;
    report->seconds = clock_seconds(duration);
    report->waiting_seconds = clock_seconds(update->waiting);
    report->planning_seconds = clock_seconds(update->planning);
    report->copying_seconds = clock_seconds(duration - update->waiting - update->planning);
    for (size_t i = 0; i < machine->peer_count; i++) {
        if (machine->peers[i].phase != PEER_IDLE) {
            add_peer(report, &machine->peers[i]);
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

static bool gave_way(const wsync_producer *self, const wsync_report *report) {
    bool is_blameless = self->machine.is_withdrawing && self->machine.wait.cut_short_by == 0;
    for (size_t i = 0; i < report->consumer_count; i++) {
        is_blameless = is_blameless && report->consumers[i]->outcome != WSYNC_FAILED;
    }
    return is_blameless;
}

static void explain(const wsync_producer *self, const wsync_report *report, wsync_error *error) {
    const settings *values = &self->resources.values;
    const char *endpoint = wsync_producer_endpoint(self);
    uint32_t quorum = self->update.options.consumers;
    if (gave_way(self, report)) {
        error_write(error, WSYNC_ERR_SUPERSEDED,
                    "version %" PRId64 " was superseded when %zu of %" PRIu32
                    " consumers had committed it",
                    report->version, report_takers(report), quorum);
        return;
    }
    bool by_invitation = self->machine.by_invitation;
    if (report->consumer_count == 0 && by_invitation) {
        error_write(error, WSYNC_ERR_PEER,
                    "no consumer was invited to version %" PRId64
                    " on endpoint %s, or only ones that have closed",
                    report->version, endpoint);
        return;
    }
    if (report->consumer_count == 0) {
        error_write(error, WSYNC_ERR_TIMEOUT, "no consumer connected to endpoint %s within %g s",
                    endpoint, clock_seconds(values->accept_timeout));
        return;
    }
    wsync_status status = status_of(report);
    error_write(error, status,
                "%zu of %" PRIu32 " consumers committed version %" PRId64 " on endpoint %s",
                report_takers(report), quorum, report->version, endpoint);
    if (report->consumer_count < quorum && by_invitation) {
        error_write(error, status, "%s; only %zu were invited", error->message,
                    report->consumer_count);
    } else if (report->consumer_count < quorum) {
        error_write(error, status, "%s; only %zu connected within %g s", error->message,
                    report->consumer_count, clock_seconds(values->accept_timeout));
    }
    for (size_t i = 0; i < report->consumer_count; i++) {
        const wsync_consumer_report *named = report->consumers[i];
        if (!outcome_counts(named->outcome)) {
            error_write(error, status, "%s; consumer %s: %s", error->message, named->name,
                        named->reason);
        }
    }
}

void report_make(wsync_producer *self) {
    sending *update = &self->update;
    const wsync_report *report = update->report = make_report(self);
    if (update->failure.status != WSYNC_OK) {
        return;
    }
    if (report == NULL) {
        (void)error_no_memory(&update->failure);
        return;
    }
    if (report_takers(report) < update->options.consumers && !self->offer_policy.catches_up) {
        explain(self, report, &update->failure);
        if (self->machine.refusal.status != WSYNC_OK) {
            error_write(&update->failure, update->failure.status, "%s; %s", update->failure.message,
                        self->machine.refusal.message);
        }
        return;
    }
    for (size_t i = 0; i < report->consumer_count; i++) {
        const wsync_consumer_report *named = report->consumers[i];
        if (!outcome_counts(named->outcome)) {
            log_write(named->outcome == WSYNC_BUSY ? WSYNC_LOG_INFO : WSYNC_LOG_WARNING,
                      "consumer %s did not commit version %" PRId64 ": %s", named->name,
                      report->version, named->reason);
        }
    }
}

#include "producer/machine/report.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/text.h"
#include "common/transport/transport.h"

/* A report is one allocation: itself, the pointers to its rows, and the rows. */
typedef struct row {
    wsync_consumer_report shown;
    char name[SETTINGS_NAME_BYTES];
    wsync_error failure;
    wsync_error passed_over;
    char why_full[sizeof(((peer *)NULL)->why_full)];
    wsync_error why_loader;
} row;

wsync_report *report_create(const wsync_report *totals, size_t most) {
    wsync_report *self = malloc(sizeof(*self) + most * (sizeof(void *) + sizeof(row)));
    if (self != NULL) {
        const wsync_consumer_report **shown = (const wsync_consumer_report **)(self + 1);
        *self = *totals;
        self->struct_size = sizeof(*self);
        self->consumers = shown;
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
    text_printable(target, capacity, text.data, text.size);
    return target;
}

void report_add(wsync_report *self, wsync_consumer_report shown, report_texts texts) {
    row *added = (row *)self->consumers[self->consumer_count++];
    shown.struct_size = sizeof(shown);
    text_copy(added->name, sizeof(added->name), texts.name.data, texts.name.size);
    shown.name = added->name;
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

/* The rest of a row is about rank 0's own route. */
static wsync_error describe_passed_over(const peer *member, uint64_t failed_ranks) {
    wsync_error text = member->passed_over;
    if (failed_ranks > 0) {
        error_write(&text, WSYNC_OK,
                    "a faster transport has failed from %" PRIu64
                    " of the producer's other ranks, whose logs say why%s%s",
                    failed_ranks, text.message[0] != '\0' ? "; " : "", text.message);
    }
    return text;
}

static void add_peer(wsync_report *report, const peer *member, const report_facts *facts) {
    bool has_accepted = member->transport != TRANSPORT_AUTO;
    consumer_bytes sent = {0};
    for (size_t i = 0; has_accepted && i < facts->sent_count; i++) {
        sent = facts->sent[i].peer_number == member->number ? facts->sent[i] : sent;
    }
    transport_kind finished_by = member->fallback.is_asked ? TRANSPORT_FALLBACK : member->transport;
    wsync_error passed_over = describe_passed_over(member, sent.failed_ranks);
    bool committed = member->phase == PEER_COMMITTED;
    wsync_consumer_report shown = {
        .outcome = committed ? (member->is_staged ? WSYNC_STAGED : WSYNC_COMMITTED)
                   : member->phase == PEER_BUSY ? WSYNC_BUSY
                                                : WSYNC_FAILED,
        .status = committed ? WSYNC_OK : member->failure.status,
        .transport = has_accepted ? transport_name(finished_by) : "",
        .bytes = sent.bytes,
        .loader_tensors = member->loader_tensors};
    report_add(
        report, shown,
        (report_texts){.name = span_of_text(member->name),
                       .reason = span_of_text(committed ? "" : member->failure.message),
                       .passed_over = span_of_text(passed_over.message),
                       .why_full = span_of_text(sent.why_full ? sent.why_full : member->why_full),
                       .why_loader = span_of_text(member->why_loader.message)});
}

/* The status of a publish that too few committed. That of the first consumer to fail is passed on
 * only if it is true of the producer too: its running out of memory, say, is not. */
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

static bool was_superseded(const producer_machine *machine, const wsync_report *report) {
    bool has_failure = false;
    for (size_t i = 0; i < report->consumer_count; i++) {
        has_failure |= report->consumers[i]->outcome == WSYNC_FAILED;
    }
    return machine->is_withdrawing && machine->wait.cut_short_by == 0 && !has_failure;
}

static void explain(const producer_machine *machine, const wsync_report *report,
                    const char *endpoint, wsync_error *error) {
    const settings *values = machine->values;
    uint32_t quorum = machine->rules.quorum;
    if (was_superseded(machine, report)) {
        error_write(error, WSYNC_ERR_SUPERSEDED,
                    "version %" PRId64 " was superseded when %zu of %" PRIu32
                    " consumers had committed it",
                    report->version, report_counted(report), quorum);
        return;
    }
    bool by_invitation = machine->rules.by_invitation;
    if (report->consumer_count == 0 && by_invitation) {
        error_write(error, WSYNC_ERR_PEER,
                    "no consumer was invited to version %" PRId64
                    " on endpoint %s, or only ones that have closed",
                    report->version, endpoint);
        return;
    }
    if (report->consumer_count == 0) {
        error_write(error, WSYNC_ERR_TIMEOUT,
                    "no consumer connected to endpoint %s within %g s; start one with the same "
                    "endpoint (and over tcp the same key), or raise accept_timeout",
                    endpoint, clock_seconds(values->accept_timeout));
        return;
    }
    wsync_status status = status_of(report);
    error_write(error, status,
                "%zu of %" PRIu32 " consumers committed version %" PRId64 " on endpoint %s",
                report_counted(report), quorum, report->version, endpoint);
    if (report->consumer_count < quorum && by_invitation) {
        error_write(error, status, "%s; only %zu were invited", error->message,
                    report->consumer_count);
    } else if (report->consumer_count < quorum) {
        error_write(error, status,
                    "%s; only %zu connected within %g s, so start the others, lower `consumers` or "
                    "raise accept_timeout",
                    error->message, report->consumer_count, clock_seconds(values->accept_timeout));
    }
    bool has_busy = false;
    for (size_t i = 0; i < report->consumer_count; i++) {
        const wsync_consumer_report *named = report->consumers[i];
        has_busy |= named->outcome == WSYNC_BUSY;
        if (!outcome_counts(named->outcome)) {
            error_write(error, status, "%s; consumer %s: %s", error->message, named->name,
                        named->reason);
        }
    }
    if (has_busy && !by_invitation) {
        error_write(error, status,
                    "%s; a consumer must poll while the producer publishes, so poll more often or "
                    "raise accept_timeout",
                    error->message);
    }
}

static void log_failures(const wsync_report *report) {
    for (size_t i = 0; i < report->consumer_count; i++) {
        const wsync_consumer_report *named = report->consumers[i];
        if (!outcome_counts(named->outcome)) {
            log_write(named->outcome == WSYNC_BUSY ? WSYNC_LOG_INFO : WSYNC_LOG_WARNING,
                      "consumer %s did not commit version %" PRId64 ": %s", named->name,
                      report->version, named->reason);
        }
    }
}

wsync_report *report_make(const producer_machine *machine, const report_facts *facts,
                          wsync_error *failure) {
    bool has_failed = failure->status != WSYNC_OK;
    wsync_report *report = report_create(&facts->totals, machine->peer_count);
    if (report == NULL) {
        (void)error_no_memory(has_failed ? NULL : failure);
        return NULL;
    }
    FOR_PEERS(member, machine) {
        if (member->phase != PEER_IDLE) {
            add_peer(report, member, facts);
        }
    }
    if (has_failed) {
        return report;
    }
    if (report_counted(report) >= machine->rules.quorum || machine->rules.catches_up) {
        log_failures(report);
        return report;
    }
    explain(machine, report, facts->endpoint, failure);
    if (machine->refusal.status != WSYNC_OK) {
        error_write(failure, failure->status, "%s; %s", failure->message, machine->refusal.message);
    }
    return report;
}

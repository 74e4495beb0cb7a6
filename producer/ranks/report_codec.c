#include "producer/ranks/report_codec.h"

#include "common/control/codec.h"
#include "common/transport/transport.h"

#define MOST_ROWS (1 << 20)

typedef struct item {
    uint64_t status;
    span reason;
    uint64_t bytes;

    bool has_report;
    int64_t version;
    uint64_t tensors;
    uint64_t wire_bytes;
    int64_t waiting;
    int64_t planning;
    int64_t copying;
    uint64_t rows;

    span name;
    uint64_t outcome;
    span transport;
    span passed_over;
    span why_full;
    uint64_t loader_tensors;
    span why_loader;
} item;

static const codec_field fields[] = {
    CODEC_FIELD(item, status, CODEC_UINT),         CODEC_FIELD(item, reason, CODEC_TEXT),
    CODEC_FIELD(item, bytes, CODEC_UINT),          CODEC_FIELD(item, has_report, CODEC_BOOL),
    CODEC_FIELD(item, version, CODEC_INT),         CODEC_FIELD(item, tensors, CODEC_UINT),
    CODEC_FIELD(item, wire_bytes, CODEC_UINT),     CODEC_FIELD(item, waiting, CODEC_INT),
    CODEC_FIELD(item, planning, CODEC_INT),        CODEC_FIELD(item, copying, CODEC_INT),
    CODEC_FIELD(item, rows, CODEC_UINT),           CODEC_FIELD(item, name, CODEC_TEXT),
    CODEC_FIELD(item, outcome, CODEC_UINT),        CODEC_FIELD(item, transport, CODEC_TEXT),
    CODEC_FIELD(item, passed_over, CODEC_TEXT),    CODEC_FIELD(item, why_full, CODEC_TEXT),
    CODEC_FIELD(item, loader_tensors, CODEC_UINT), CODEC_FIELD(item, why_loader, CODEC_TEXT),
};
static const codec_schema schema = {fields, COUNT_OF(fields)};

wsync_status report_encode(const wsync_report *report, const wsync_error *outcome, blob *out,
                           wsync_error *error) {
    item head = {0};
    if (report != NULL) {
        head = (item){.bytes = report->bytes,
                      .has_report = true,
                      .version = report->version,
                      .tensors = report->tensors,
                      .wire_bytes = report->wire_bytes,
                      .waiting = (int64_t)(report->waiting_seconds * SECOND),
                      .planning = (int64_t)(report->planning_seconds * SECOND),
                      .copying = (int64_t)(report->copying_seconds * SECOND),
                      .rows = report->consumer_count};
    }
    head.status = outcome->status;
    head.reason = span_of_text(outcome->status != WSYNC_OK ? outcome->message : "");
    TRY(codec_encode(&schema, &head, out, error));
    for (size_t i = 0; i < head.rows; i++) {
        const wsync_consumer_report *shown = report->consumers[i];
        item row = {.status = shown->status,
                    .reason = span_of_text(shown->reason),
                    .bytes = shown->bytes,
                    .name = span_of_text(shown->name),
                    .outcome = shown->outcome,
                    .transport = span_of_text(shown->transport),
                    .passed_over = span_of_text(shown->passed_over),
                    .why_full = span_of_text(shown->why_full),
                    .loader_tensors = shown->loader_tensors,
                    .why_loader = span_of_text(shown->why_loader)};
        TRY(codec_encode(&schema, &row, out, error));
    }
    return WSYNC_OK;
}

static wsync_status decode_rows(span encoded, uint64_t count, wsync_report *report,
                                wsync_error *error) {
    for (uint64_t i = 0; i < count; i++) {
        item row;
        TRY(codec_decode_next(&schema, &encoded, &row, error));
        transport_kind kind = transport_from_name(row.transport);
        wsync_consumer_report shown = {.outcome = (wsync_outcome)row.outcome,
                                       .status = (wsync_status)row.status,
                                       .transport =
                                           kind != TRANSPORT_AUTO ? transport_name(kind) : "",
                                       .bytes = row.bytes,
                                       .loader_tensors = row.loader_tensors};
        report_add(
            report, shown,
            (report_texts){row.name, row.reason, row.passed_over, row.why_full, row.why_loader});
    }
    return WSYNC_OK;
}

wsync_status report_decode(span encoded, wsync_report **report, wsync_error *outcome,
                           wsync_error *error) {
    item head;
    TRY(codec_decode_next(&schema, &encoded, &head, error));
    if (head.status != WSYNC_OK) {
        (void)message_failure(&(message){.status = head.status, .reason = head.reason}, outcome);
    }
    if (!head.has_report) {
        return WSYNC_OK;
    }
    if (head.rows > SMALLER(encoded.size, MOST_ROWS)) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the report is malformed");
    }
    wsync_report totals = {.version = head.version,
                           .tensors = head.tensors,
                           .bytes = head.bytes,
                           .wire_bytes = head.wire_bytes,
                           .seconds = clock_seconds(head.waiting) + clock_seconds(head.planning) +
                                      clock_seconds(head.copying),
                           .waiting_seconds = clock_seconds(head.waiting),
                           .planning_seconds = clock_seconds(head.planning),
                           .copying_seconds = clock_seconds(head.copying)};
    *report = report_create(&totals, head.rows);
    return *report != NULL ? decode_rows(encoded, head.rows, *report, error)
                           : error_no_memory(error);
}

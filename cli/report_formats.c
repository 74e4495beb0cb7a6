#include "cli/report_formats.h"

#include "common/base/size_label.h"
#include <inttypes.h>

static json_t *consumers_json(const wsync_report *report, wsync_outcome outcome) {
    json_t *list = json_array();
    for (size_t i = 0; i < report->consumer_count; i++) {
        const wsync_consumer_report *each = report->consumers[i];
        if (each->outcome == outcome) {
            json_array_append_new(
                list, json_pack("{so ss so so sI so sI so}", "name", output_json_text(each->name),
                                "transport", each->transport, "passed_over",
                                output_json_text(each->passed_over), "reason",
                                output_json_text(each->reason), "bytes", (json_int_t)each->bytes,
                                "why_full", output_json_text(each->why_full), "loader_tensors",
                                (json_int_t)each->loader_tensors, "why_loader",
                                output_json_text(each->why_loader)));
        }
    }
    return list;
}

wsync_status report_print_json(const wsync_report *report, json_t *head, wsync_error *error) {
    /* clang-format off */
    json_t *fields = json_pack("{sI sI sI sf sf sf sf so so so so}",
        "tensors", (json_int_t)report->tensors,
        "bytes", (json_int_t)report->bytes,
        "wire_bytes", (json_int_t)report->wire_bytes,
        "seconds", report->seconds,
        "waiting_seconds", report->waiting_seconds,
        "planning_seconds", report->planning_seconds,
        "copying_seconds", report->copying_seconds,
        "committed", consumers_json(report, WSYNC_COMMITTED),
        "staged", consumers_json(report, WSYNC_STAGED),
        "busy", consumers_json(report, WSYNC_BUSY),
        "failed", consumers_json(report, WSYNC_FAILED));
    /* clang-format on */
    if (json_object_update_new(head, fields) != 0) {
        json_decref(head);
        return error_no_memory(error);
    }
    return output_json(head, error);
}

void report_print_text(const wsync_report *report) {
    output_line("version %" PRId64 ": sent %" PRIu64 " tensors (%s) in %.3f s", report->version,
                report->tensors, size_label_of((double)report->bytes).text,
                report->seconds - report->waiting_seconds);
    for (size_t i = 0; i < report->consumer_count; i++) {
        const wsync_consumer_report *each = report->consumers[i];
        if (each->outcome == WSYNC_COMMITTED) {
            output_line("  %s committed over %s", each->name, each->transport);
        } else if (each->outcome == WSYNC_STAGED) {
            output_line("  %s staged it over %s", each->name, each->transport);
        } else {
            output_line("  %s did not commit: %s", each->name, each->reason);
        }
    }
}

#include "producer/machine/totals.h"

#include "common/base/clock.h"

static bool has_reached_any(const wsync_report *report) {
    return report != NULL && report->committed + report->staged > 0;
}

static void add_transfer(update_totals *self, const wsync_report *report) {
    size_t bucket = 0;
    while (bucket < COUNT_OF(status_sync_bounds) && report->seconds > status_sync_bounds[bucket]) {
        bucket++;
    }
    self->syncs[bucket]++;
    self->counts.tensor_bytes += report->bytes;
    self->counts.waiting_time += (int64_t)(report->waiting_seconds * SECOND);
    self->counts.planning_time += (int64_t)(report->planning_seconds * SECOND);
    self->counts.copying_time += (int64_t)(report->copying_seconds * SECOND);
}

/* Gives whether any consumer has failed. */
static bool add_failures(status_totals *counts, update_ending ended) {
    bool has_any = false;
    for (size_t i = 0; i < ended.report->consumer_count; i++) {
        const wsync_consumer_report *row = ended.report->consumers[i];
        if (row->outcome == WSYNC_FAILED || (row->outcome == WSYNC_BUSY && !ended.serves_late)) {
            ++*(row->transport[0] != '\0' ? &counts->transfer_failures : &counts->accept_failures);
            has_any = true;
        }
    }
    return has_any;
}

static void add_result(update_totals *self, update_ending ended, int64_t now) {
    status_totals *counts = &self->counts;
    bool has_failures = add_failures(counts, ended);
    if (ended.status == WSYNC_OK && has_reached_any(ended.report)) {
        ++*(has_failures ? &counts->degraded : &counts->ok);
        self->updated_at = now;
    } else if (has_failures) {
        counts->failed++;
    } else if (!ended.is_unawaited) {
        /* Too few came. */
        counts->failed++;
        counts->accept_failures++;
    }
}

void totals_add(update_totals *self, update_ending ended, int64_t now) {
    if (ended.report != NULL) {
        self->counts.wire_bytes += ended.report->wire_bytes;
    }
    if (has_reached_any(ended.report)) {
        add_transfer(self, ended.report);
    }
    /* `produce --watch` cancels an offer for a newer checkpoint. */
    if (ended.status == WSYNC_ERR_SUPERSEDED ||
        (ended.status == WSYNC_ERR_CANCELLED && ended.serves_late)) {
        self->counts.superseded++;
    } else if (ended.is_own_failure || ended.report == NULL) {
        self->counts.failed++;
        self->counts.trainer_failures++;
    } else {
        add_result(self, ended, now);
    }
}

status_totals totals_describe(const update_totals *self, int64_t now) {
    status_totals shown = self->counts;
    shown.syncs = (span){(const char *)self->syncs, sizeof(self->syncs)};
    shown.since_update = now - self->updated_at;
    return shown;
}

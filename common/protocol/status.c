#include "common/protocol/status.h"

const double status_sync_bounds[] = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
                                     1,     2.5,    5,     10,   30,    60,   120, 600};

uint64_t status_syncs_in(const status_totals *totals, size_t bucket) {
    uint64_t count = 0;
    if (bucket < totals->syncs.size / sizeof(count)) {
        memcpy(&count, totals->syncs.data + bucket * sizeof(count), sizeof(count));
    }
    return count;
}

static const codec_field head_fields[] = {
    CODEC_FIELD(status_head, activity, CODEC_TEXT),
    CODEC_FIELD(status_head, versions, CODEC_UINT),
    CODEC_FIELD(status_head, version, CODEC_INT),
    CODEC_FIELD(status_head, consumers, CODEC_UINT),
    CODEC_FIELD(status_head, totals.ok, CODEC_UINT),
    CODEC_FIELD(status_head, totals.degraded, CODEC_UINT),
    CODEC_FIELD(status_head, totals.failed, CODEC_UINT),
    CODEC_FIELD(status_head, totals.superseded, CODEC_UINT),
    CODEC_FIELD(status_head, totals.trainer_failures, CODEC_UINT),
    CODEC_FIELD(status_head, totals.accept_failures, CODEC_UINT),
    CODEC_FIELD(status_head, totals.transfer_failures, CODEC_UINT),
    CODEC_FIELD(status_head, totals.wire_bytes, CODEC_UINT),
    CODEC_FIELD(status_head, totals.tensor_bytes, CODEC_UINT),
    CODEC_FIELD(status_head, totals.waiting_time, CODEC_INT),
    CODEC_FIELD(status_head, totals.planning_time, CODEC_INT),
    CODEC_FIELD(status_head, totals.copying_time, CODEC_INT),
    CODEC_FIELD(status_head, totals.since_update, CODEC_INT),
    CODEC_FIELD(status_head, totals.syncs, CODEC_BYTES),
};
const codec_schema status_head_schema = {head_fields, COUNT_OF(head_fields)};

static const codec_field row_fields[] = {
    CODEC_FIELD(status_row, name, CODEC_TEXT),
    CODEC_FIELD(status_row, id, CODEC_UINT),
    CODEC_FIELD(status_row, relay, CODEC_TEXT),
    CODEC_FIELD(status_row, replica, CODEC_TEXT),
    CODEC_FIELD(status_row, rank, CODEC_UINT),
    CODEC_FIELD(status_row, connection, CODEC_TEXT),
    CODEC_FIELD(status_row, state, CODEC_TEXT),
    CODEC_FIELD(status_row, version, CODEC_INT),
    CODEC_FIELD(status_row, transport, CODEC_TEXT),
    CODEC_FIELD(status_row, lag, CODEC_UINT),
    CODEC_FIELD(status_row, lag_time, CODEC_INT),
    CODEC_FIELD(status_row, error, CODEC_TEXT),
    CODEC_FIELD(status_row, answered, CODEC_BOOL),
    CODEC_FIELD(status_row, paused, CODEC_BOOL),
    CODEC_FIELD(status_row, paused_time, CODEC_INT),
};
const codec_schema status_row_schema = {row_fields, COUNT_OF(row_fields)};

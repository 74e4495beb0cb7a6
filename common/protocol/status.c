#include "common/protocol/status.h"

static const codec_field head_fields[] = {
    CODEC_FIELD(status_head, activity, CODEC_TEXT),
    CODEC_FIELD(status_head, versions, CODEC_UINT),
    CODEC_FIELD(status_head, version, CODEC_INT),
    CODEC_FIELD(status_head, consumers, CODEC_UINT),
};
const codec_schema status_head_schema = {head_fields, COUNT_OF(head_fields)};

static const codec_field row_fields[] = {
    CODEC_FIELD(status_row, name, CODEC_TEXT),
    CODEC_FIELD(status_row, id, CODEC_UINT),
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

#include "common/protocol/survey.h"

static const codec_field head_fields[] = {
    CODEC_FIELD(survey_head, activity, CODEC_TEXT),
    CODEC_FIELD(survey_head, versions, CODEC_UINT),
    CODEC_FIELD(survey_head, version, CODEC_INT),
    CODEC_FIELD(survey_head, consumers, CODEC_UINT),
};
const codec_schema survey_head_schema = {head_fields, COUNT_OF(head_fields)};

static const codec_field row_fields[] = {
    CODEC_FIELD(survey_row, name, CODEC_TEXT),       CODEC_FIELD(survey_row, id, CODEC_UINT),
    CODEC_FIELD(survey_row, replica, CODEC_TEXT),    CODEC_FIELD(survey_row, rank, CODEC_UINT),
    CODEC_FIELD(survey_row, connection, CODEC_TEXT), CODEC_FIELD(survey_row, state, CODEC_TEXT),
    CODEC_FIELD(survey_row, version, CODEC_INT),     CODEC_FIELD(survey_row, transport, CODEC_TEXT),
    CODEC_FIELD(survey_row, lag, CODEC_UINT),        CODEC_FIELD(survey_row, lag_time, CODEC_INT),
    CODEC_FIELD(survey_row, error, CODEC_TEXT),      CODEC_FIELD(survey_row, answered, CODEC_BOOL),
};
const codec_schema survey_row_schema = {row_fields, COUNT_OF(row_fields)};

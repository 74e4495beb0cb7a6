#include "producer/relayed/relayed_rows.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "common/control/codec.h"

typedef struct wire_row {
    uint64_t id;
    span name;
    uint64_t connection;
    uint64_t state;
    int64_t version;
    uint64_t step;
    span error;
} wire_row;

static const codec_field fields[] = {
    CODEC_FIELD(wire_row, id, CODEC_UINT),         CODEC_FIELD(wire_row, name, CODEC_TEXT),
    CODEC_FIELD(wire_row, connection, CODEC_UINT), CODEC_FIELD(wire_row, state, CODEC_UINT),
    CODEC_FIELD(wire_row, version, CODEC_INT),     CODEC_FIELD(wire_row, step, CODEC_UINT),
    CODEC_FIELD(wire_row, error, CODEC_TEXT),
};
static const codec_schema schema = {fields, COUNT_OF(fields)};

wsync_status relayed_rows_encode(const wsync_survey *survey, blob *out, wsync_error *error) {
    out->size = 0;
    for (size_t i = 0; i < survey->consumer_count; i++) {
        const wsync_consumer_status *shown = survey->consumers[i];
        wire_row row = {.id = shown->id,
                        .name = span_of_text(shown->name),
                        .connection = shown->connection,
                        .state = shown->state,
                        .version = shown->version,
                        .step = shown->step,
                        .error = span_of_text(shown->error)};
        TRY(codec_encode(&schema, &row, out, error));
    }
    return WSYNC_OK;
}

/* Rows seldom change places, so the search starts at `likely`. */
static const relayed_row *find_row(const relayed_rows *earlier, uint64_t consumer, size_t likely) {
    for (size_t i = 0; i < earlier->count; i++) {
        const relayed_row *row = &earlier->rows[(likely + i) % earlier->count];
        if (row->said.id == consumer) {
            return row;
        }
    }
    return NULL;
}

static wsync_status decode(relayed_rows *self, const relayed_rows *earlier, span encoded,
                           wsync_error *error) {
    while (encoded.size > 0) {
        wire_row row;
        TRY(codec_decode_next(&schema, &encoded, &row, error));
        if (self->count == SETTINGS_MAX_CONSUMERS) {
            return error_set(error, WSYNC_ERR_PROTOCOL, "there are more than %d",
                             SETTINGS_MAX_CONSUMERS);
        }
        if (!array_reserve(&self->rows, &self->capacity, self->count + 1, sizeof(relayed_row))) {
            return error_no_memory(error);
        }
        relayed_row *added = &self->rows[self->count];
        /* Nothing that a peer makes up may pass for a consumer that can serve. */
        added->said = (wsync_consumer_status){
            .struct_size = sizeof(added->said),
            .id = row.id,
            .connection = (wsync_connection)SMALLER(row.connection, WSYNC_LOST),
            .state = (wsync_state)SMALLER(row.state, WSYNC_DIRTY),
            .version = row.version,
            .step = (wsync_step)SMALLER(row.step, WSYNC_STEP_FAILED)};
        const relayed_row *known = find_row(earlier, row.id, self->count++);
        added->invited_to = known != NULL ? known->invited_to : 0;
        added->served = known != NULL ? known->served : 0;
        text_copy(added->name, sizeof(added->name), row.name.data, row.name.size);
        text_printable(added->failure.message, sizeof(added->failure.message), row.error.data,
                       row.error.size);
    }
    return WSYNC_OK;
}

wsync_status relayed_rows_decode(relayed_rows *self, span encoded, wsync_error *error) {
    relayed_rows made = {0};
    wsync_status status = decode(&made, self, encoded, error);
    free(status == WSYNC_OK ? self->rows : made.rows);
    if (status == WSYNC_OK) {
        *self = made;
    }
    return status;
}

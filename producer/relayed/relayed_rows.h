/* A relay's consumers, as it describes them to its own producer: one map for each. */
#ifndef PRODUCER_RELAYED_RELAYED_ROWS_H
#define PRODUCER_RELAYED_RELAYED_ROWS_H

#include <weightsync/weightsync.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/settings/settings.h"

typedef struct relayed_row {
    wsync_consumer_status said; /* without its texts */
    char name[SETTINGS_NAME_BYTES];
    wsync_error failure; /* only the message is used */
    uint64_t invited_to; /* the last update of the producer that knows this row, or 0 */
    uint64_t served;     /* the number of that producer's publication that it last served, or 0 */
} relayed_row;

/* Starts zeroed; free `rows`. */
typedef struct relayed_rows {
    relayed_row *rows;
    size_t count;
    size_t capacity;
} relayed_rows;

/* Replaces the contents of `out`. */
WSYNC_MUST_USE wsync_status relayed_rows_encode(const wsync_survey *survey, blob *out,
                                                wsync_error *error);
/* Replaces the rows, and keeps each one's `invited_to` and `served`. On failure they are unchanged.
 */
WSYNC_MUST_USE wsync_status relayed_rows_decode(relayed_rows *self, span encoded,
                                                wsync_error *error);

#endif

/* Whether the destinations surely hold the last version, so that the consumer may ask for a delta.
 */
#ifndef CONSUMER_OUTPUT_DELTA_REQUEST_H
#define CONSUMER_OUTPUT_DELTA_REQUEST_H

#include "consumer/output/output.h"
#include "consumer/output/target.h"

/* Starts zeroed. */
typedef struct delta_request {
    /* The last update that was applied: rank 0's numbers, and the target's generation then. */
    uint64_t epoch;
    uint64_t update;
    uint64_t generation;
    const char *obstacle; /* static text: why those destinations cannot take a delta; or NULL */

    /* In the current update. */
    bool is_reread;
    wsync_error changed; /* what rereading the destinations found */
} delta_request;

void delta_request_start(delta_request *self);
/* As `ask_for_delta` in input.h. The first that finds no other reason rereads the destinations. */
WSYNC_MUST_USE wsync_status delta_request_decide(delta_request *self, input *from, target *into,
                                                 wsync_stream stream, const char *route_problem,
                                                 const char **why_full, wsync_error *error);
/* Once an update has been applied and checked. The digest of destination i is the runner's number
 * i. */
WSYNC_MUST_USE wsync_status delta_request_record(delta_request *self, const read_state *state,
                                                 const target *into, wsync_error *error);

#endif

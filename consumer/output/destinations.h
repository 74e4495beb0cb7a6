/* The output that writes the bound destinations. The digest of destination i is the plan runner's
 * number i. */
#ifndef CONSUMER_OUTPUT_DESTINATIONS_H
#define CONSUMER_OUTPUT_DESTINATIONS_H

#include "consumer/output/delta_request.h"
#include "consumer/output/delta_writer.h"

/* What the binding was last matched with. */
typedef struct match_basis {
    uint64_t manifest; /* 0 for nothing */
    uint64_t target;
    uint64_t is_partial;
} match_basis;

/* Starts zeroed. */
typedef struct destinations {
    output base;
    target *target;
    match_basis matched;
    delta_request delta_request;
    delta_writer delta_writer;
} destinations;

/* Matches the destinations with the update's tensors, if those are known. Nothing is written yet.
 */
WSYNC_MUST_USE wsync_status destinations_start(destinations *self, const read_state *state,
                                               target *into, wsync_stream stream,
                                               wsync_error *error);
/* Once the input is open, and before the first write. */
WSYNC_MUST_USE wsync_status destinations_prepare(destinations *self, wsync_error *error);
/* Once all is written, and what was received has been checked: notes what they now hold. */
WSYNC_MUST_USE wsync_status destinations_finish(destinations *self, wsync_error *error);

/* It can be used again. */
void destinations_free_memory(destinations *self);

#endif

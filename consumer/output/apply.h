/* The two ways of writing the bound destinations, which must have been matched if the update has a
 * manifest. Each reads the update to its end, checks what it received, and leaves the digest of
 * what each assigned destination holds in the plan runner's. */
#ifndef CONSUMER_OUTPUT_APPLY_H
#define CONSUMER_OUTPUT_APPLY_H

#include "consumer/transfer/reading.h"

WSYNC_MUST_USE wsync_status apply_stream(wsync_update *update, route_needs needs,
                                         wsync_stream stream, wsync_error *error);
WSYNC_MUST_USE wsync_status apply_pieces(wsync_update *update, route_needs needs,
                                         wsync_stream stream, wsync_error *error);

static inline uint32_t digest_as_held(uint32_t destination) {
    return destination;
}

matching apply_matching(const wsync_update *update);
bool apply_casts(const wsync_update *update, uint32_t destination);
/* Before the first write to host memory that work on the stream may still use. */
WSYNC_MUST_USE wsync_status apply_await_caller(wsync_update *update, wsync_stream stream,
                                               wsync_error *error);

#endif

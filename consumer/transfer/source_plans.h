/* The plans that copy each source's chunks into an output. Where the output's addresses stay the
 * same, plans are kept, and sources with the same pieces and the same kind of ring share one. */
#ifndef CONSUMER_TRANSFER_SOURCE_PLANS_H
#define CONSUMER_TRANSFER_SOURCE_PLANS_H

#include "consumer/output/output.h"

/* Starts zeroed. */
typedef struct source_plans {
    output *output;
    struct source_plan *all; /* for each source */
    size_t count;
    size_t capacity;
} source_plans;

/* For each update, once the input is open and the digests are chosen. If it sets *must_build,
 * source_plans_build must follow. */
WSYNC_MUST_USE wsync_status source_plans_start(source_plans *self, output *into, bool *must_build,
                                               wsync_error *error);
WSYNC_MUST_USE wsync_status source_plans_build(source_plans *self, wsync_error *error);

/* Copies `range` of the source's present chunk, which is all of it if plans are kept. */
WSYNC_MUST_USE wsync_status source_plans_copy(source_plans *self, size_t source, byte_range range,
                                              wsync_error *error);

/* Leaves it zeroed. */
void source_plans_destroy(source_plans *self);

#endif

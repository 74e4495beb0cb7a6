/* The one loop of a consumer: it reads the chunks of any input into any output, and checks them. */
#ifndef CONSUMER_TRANSFER_TRANSFER_H
#define CONSUMER_TRANSFER_TRANSFER_H

#include "consumer/output/output.h"
#include "consumer/transfer/digest_check.h"

/* What a list of wants was made from. */
typedef struct wants_basis {
    const output_ops *output;
    uint64_t generation;
    uint64_t manifest; /* 0 for nothing */
    uint64_t mode;
} wants_basis;

/* What the loop keeps for each source. */
typedef struct source_plan {
    kept_plan kept;
    uint64_t wants, layout; /* that it was built for, */
    bool has_digests;       /* and whether with digests */
    size_t cursor;          /* among the pieces, if no plan is kept */
    bool holds_chunk;       /* the last chunk has not been released */
} source_plan;

/* Starts zeroed but for the input and the runner in its `state`. */
typedef struct transfer {
    read_state state;
    wants_basis listed;
    source_plan *plans;
    size_t plan_count;
    size_t position_capacity, plan_capacity;
    digest_check check;

    /* Of the current update. */
    output *output;
    size_t ended; /* sources */
    bool has_chunks;
    size_t kept_source; /* whose chunk is used up, but was kept for a batch; or ANY_SOURCE */
} transfer;

/* Lists the output's wants, opens the input for them, and builds the plans that can be kept. */
WSYNC_MUST_USE wsync_status transfer_start(transfer *self, output *into, wsync_error *error);
/* Reads until the output pauses, or else until every copy has been queued. */
WSYNC_MUST_USE wsync_status transfer_run(transfer *self, bool *has_paused, wsync_error *error);
/* After that: waits for the device and the last ack, and compares what was received with the
 * producer's digests. */
WSYNC_MUST_USE wsync_status transfer_finish(transfer *self, wsync_error *error);

/* It can be used again. */
void transfer_free_memory(transfer *self);
void transfer_destroy(transfer *self);

#endif

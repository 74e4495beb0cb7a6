/* The one loop of a consumer: it reads the chunks of any input into any output, and checks them. */
#ifndef CONSUMER_TRANSFER_TRANSFER_H
#define CONSUMER_TRANSFER_TRANSFER_H

#include "consumer/output/output.h"
#include "consumer/transfer/digest_check.h"
#include "consumer/transfer/source_plans.h"

/* What a list of wants was made from. */
typedef struct wants_basis {
    const output_ops *output;
    uint64_t generation;
    uint64_t manifest; /* 0 for nothing */
    uint64_t mode;
} wants_basis;

/* Starts zeroed but for the input and the runner in its `state`. */
typedef struct transfer {
    read_state state;
    wants_basis listed;
    size_t position_capacity;
    source_plans plans;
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

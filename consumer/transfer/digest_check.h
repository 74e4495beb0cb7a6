/* Compares what was received with the producer's digests. A want's digest is the sum of those of
 * its pieces, whichever ranks sent them. */
#ifndef CONSUMER_TRANSFER_DIGEST_CHECK_H
#define CONSUMER_TRANSFER_DIGEST_CHECK_H

#include "consumer/output/output.h"

typedef struct sent_digest {
    uint64_t sum;
    bool is_incomplete; /* a rank that has a piece of the want sends no digests */
} sent_digest;

/* Only working memory. Starts zeroed. */
typedef struct digest_check {
    sent_digest *sent; /* for each want */
    size_t capacity;
} digest_check;

/* After every source has ended, and the runner has been drained. */
WSYNC_MUST_USE wsync_status digest_check_run(digest_check *self, const read_state *state,
                                             wsync_error *error);

void digest_check_destroy(digest_check *self);

#endif

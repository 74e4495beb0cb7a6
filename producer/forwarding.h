/* What a relay needs of its producer beyond the public calls: publishing tensors in host memory
 * that must have another producer's digests. Such a producer makes no other publish. */
#ifndef PRODUCER_FORWARDING_H
#define PRODUCER_FORWARDING_H

#include "common/tensor/view_list.h"
#include "producer/send/terms.h"

typedef struct forwarded {
    const view_list *tensors;
    bool is_disjoint; /* as the trainer said of its own */
    /* The trainer's, one for each view. Like the bytes, they may come during `before_offer`. */
    const uint64_t *digests;
    offer_policy policy;
    int64_t accept_timeout;
} forwarded;

/* Like wsync_producer_publish_views. No consumer is granted its commit unless what it was sent is
 * known to be the trainer's. A catch-up must have the whole version. */
WSYNC_MUST_USE wsync_status producer_forward(wsync_producer *producer, const forwarded *update,
                                             const wsync_publish_options *options,
                                             wsync_report **report, wsync_error *error);

/* Fails with WSYNC_ERR_CORRUPT unless all the tensors have their digests. Consumers hear meanwhile
 * that the producer is at work, and it can be cancelled. */
WSYNC_MUST_USE wsync_status producer_reread(wsync_producer *producer, const forwarded *update,
                                            wsync_error *error);

/* Appends the ids of the consumers that hold the latest update, with all their replica. */
WSYNC_MUST_USE wsync_status producer_list_up_to_date(wsync_producer *producer, blob *ids,
                                                     wsync_error *error);

/* Any thread: makes an offer that stands ask `should_withdraw` now. */
void producer_wake(wsync_producer *producer);

#endif

#include "consumer/machine/ranks.h"

static bool has_matching_offer(const consumer_machine *rank0, const consumer_machine *other) {
    const offer *pending = &other->pending;
    return pending->update != 0 && rank0->phase == CONSUMER_READING &&
           pending->rank0_epoch == rank0->taken.epoch &&
           pending->rank0_update == rank0->taken.update;
}

bool consumer_ranks_take(const consumer_machine *rank0, consumer_machine *other) {
    other->is_following = has_matching_offer(rank0, other) && consumer_machine_take(other);
    return other->is_following;
}

void consumer_ranks_review(consumer_machine *rank0, consumer_machine *other) {
    if (other->is_following && other->phase == CONSUMER_IDLE) {
        other->is_following = false;
        if (other->outcome.status != WSYNC_OK) {
            consumer_machine_fail(rank0, &other->outcome);
        }
    }
    /* The caller will never take an offer that does not match, and its rank waits for an answer. */
    if ((!has_matching_offer(rank0, other) && consumer_machine_take(other)) ||
        (other->is_following && rank0->phase == CONSUMER_IDLE)) {
        other->is_following = false;
        wsync_error cause = WSYNC_ERROR_INIT;
        error_write(&cause, WSYNC_ERR_ABORTED, "its update from rank 0 is over");
        consumer_machine_fail(other, &cause);
    }
}

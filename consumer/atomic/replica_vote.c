#include "consumer/atomic/replica_vote.h"

#include <string.h>

void replica_vote_set_failure(replica_vote *self, const wsync_error *failure) {
    self->status = failure->status;
    memcpy(self->reason, failure->message, strnlen(failure->message, sizeof(self->reason)));
}

wsync_status replica_vote_failure(const replica_vote *self, size_t rank, const char *replica,
                                  wsync_error *error) {
    return error_set(error, WSYNC_ERR_PEER, "rank %zu of replica %s failed: %.*s", rank, replica,
                     (int)sizeof(self->reason), self->reason);
}

/* `ranks` if none has. */
static size_t first_failed(const replica_vote *votes, size_t ranks) {
    size_t rank = 0;
    while (rank < ranks && votes[rank].status == WSYNC_OK) {
        rank++;
    }
    return rank;
}

poll_verdict replica_votes_decide_poll(const replica_vote *votes, size_t ranks) {
    poll_verdict verdict = {.failed_rank = first_failed(votes, ranks)};
    bool all_have_it = update_id_is_set(votes[0].staged);
    bool all_wait = true;
    for (const replica_vote *vote = votes; vote < votes + ranks; vote++) {
        all_have_it = all_have_it && update_ids_equal(vote->staged, votes[0].staged);
        all_wait = all_wait && vote->waits;
        if (!update_id_is_set(verdict.awaited) || (vote->filling.epoch == verdict.awaited.epoch &&
                                                   vote->filling.update > verdict.awaited.update)) {
            verdict.awaited = vote->filling;
        }
    }
    verdict.result = verdict.failed_rank < ranks ? POLL_FAILED
                     : all_have_it               ? POLL_OFFER
                     : all_wait                  ? POLL_AGAIN
                                                 : POLL_NOTHING;
    return verdict;
}

end_verdict replica_votes_decide_end(const replica_vote *votes, size_t ranks) {
    if (votes == NULL) {
        return (end_verdict){END_DIRTY, ranks};
    }
    bool is_touched = false;
    for (size_t rank = 0; rank < ranks; rank++) {
        is_touched = is_touched || votes[rank].touched;
    }
    size_t failed_rank = first_failed(votes, ranks);
    return (end_verdict){failed_rank == ranks ? END_READY
                         : is_touched         ? END_DIRTY
                                              : END_UNCHANGED,
                         failed_rank};
}

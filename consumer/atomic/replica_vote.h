/* What the ranks of a replica tell each other, and what follows from it. These functions are pure,
 * and give every rank the same answer for the same votes. A lone consumer is a replica of one. */
#ifndef CONSUMER_ATOMIC_REPLICA_VOTE_H
#define CONSUMER_ATOMIC_REPLICA_VOTE_H

#include "common/base/error.h"

/* A version is only a label, which may come again with other bytes. Zeroed for none. */
typedef struct update_id {
    uint64_t epoch;
    uint64_t update;
} update_id;

static inline bool update_id_is_set(update_id self) {
    return self.update != 0;
}

static inline bool update_ids_equal(update_id a, update_id b) {
    return a.epoch == b.epoch && a.update == b.update;
}

/* It travels as it is. Starts zeroed. */
typedef struct replica_vote {
    update_id staged; /* and reserved for this poll */
    update_id filling;
    uint32_t status;  /* of this rank's failure */
    uint16_t waits;   /* its poll has time left */
    uint16_t touched; /* it has written, or handed over, some of the update */
    char reason[472];
} replica_vote;

void replica_vote_set_failure(replica_vote *self, const wsync_error *failure);
/* The failure of that rank, as an error of ours. */
wsync_status replica_vote_failure(const replica_vote *self, size_t rank, const char *replica,
                                  wsync_error *error);

typedef enum poll_result {
    POLL_OFFER,
    POLL_AGAIN,
    POLL_NOTHING,
    POLL_FAILED
} poll_result;

typedef struct poll_verdict {
    poll_result result;
    update_id awaited;  /* that some rank is still filling */
    size_t failed_rank; /* the first rank that failed */
} poll_verdict;

/* A poll offers only what every rank has reserved, and waits only while all of them would. */
poll_verdict replica_votes_decide_poll(const replica_vote *votes, size_t ranks);

typedef enum end_result {
    END_READY,
    END_UNCHANGED,
    END_DIRTY
} end_result;

typedef struct end_verdict {
    end_result result;
    size_t failed_rank;
} end_verdict;

/* After an update. `votes` is NULL for a rank that could not learn them. */
end_verdict replica_votes_decide_end(const replica_vote *votes, size_t ranks);

#endif

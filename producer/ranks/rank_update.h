/* The steps that a producer's ranks take together in one update. They exchange their holdings; rank
 * 0 makes the offer, and tells the others which consumers will ask them for pieces; all send; and
 * all learn the outcome from rank 0, with which a consumer commits last. A producer of one rank
 * needs only the exchange, and only for shards. Unless noted, the event loop's lock is not held. */
#ifndef PRODUCER_RANKS_RANK_UPDATE_H
#define PRODUCER_RANKS_RANK_UPDATE_H

#include "producer/machine/report.h"
#include "producer/ranks/exchange.h"

/* What the other ranks expect of this one. */
typedef enum rank_expectation {
    RANKS_EXPECT_NOTHING,
    RANKS_EXPECT_PROGRESS, /* calls that a rank cannot make once it has failed */
    RANKS_EXPECT_OUTCOME
} rank_expectation;

/* Starts zeroed. */
typedef struct rank_update {
    resources *own;
    rank_group group;
    rank_exchange exchange;
    rank_expectation expected;
    bool adds;

    span encoded_map; /* empty unless the update has shards or several ranks */
    shard_map map;
    uint64_t map_id;

    /* Rank 0's offer, and who accepted it. */
    uint64_t rank0_epoch;
    uint64_t rank0_update;
    blob consumers; /* their ids */
    blob readers;   /* those of them that read this rank */
    blob scratch;
} rank_update;

void rank_update_init(rank_update *self, resources *own);
/* After event_loop_stop, and before the channel closes. */
void rank_update_destroy(rank_update *self);

/* Fills in the header's GPU. If `failure` is one already, all ranks fail with it. A shard map that
 * has changed gets `fresh_id`. */
WSYNC_MUST_USE wsync_status rank_update_exchange(rank_update *self, rank_header header,
                                                 uint64_t fresh_id, wsync_error *failure);

/* Rank 0 calls this after its offer, and the others before theirs. */
WSYNC_MUST_USE wsync_status rank_update_share_consumer_list(rank_update *self,
                                                            const producer_machine *machine,
                                                            wsync_error *error);

/* The lock may be held. Shows that this rank is at work, and fails if another has failed. */
WSYNC_MUST_USE wsync_status rank_update_note_work(rank_update *self, wsync_error *error);

/* Returns once every rank has added its last tensor. */
WSYNC_MUST_USE wsync_status rank_update_end_adding(rank_update *self, wsync_error *error);

/* Every rank has found the same reason to fail, so none waits for another. */
void rank_update_fail_together(rank_update *self);

/* Once this rank's consumers have their outcomes: adds up what all ranks sent, and makes another
 * rank's failure this one's. A rank that failed part-way only tells the others, and does not wait:
 * they may be in a collective call of the caller's, which needs this rank to return. */
void rank_update_add_up(rank_update *self, consumer_bytes *sent, size_t count, uint64_t *wire_bytes,
                        wsync_error *failure);
/* Then gives the other ranks all three of rank 0's. */
void rank_update_share_report(rank_update *self, bool *resumes, wsync_report **report,
                              wsync_error *failure);

#endif

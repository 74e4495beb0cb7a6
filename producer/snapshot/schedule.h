/* How the snapshot threads of a producer's ranks choose their next step. It is pure: it touches no
 * thread, socket or clock.
 *
 * Before each step the threads exchange their states, and each decides from the same ones. A thread
 * with a snapshot to send always joins the next exchange. An idle thread joins only if its last
 * step says so, so all ranks agree on who will come. */
#ifndef PRODUCER_SNAPSHOT_SCHEDULE_H
#define PRODUCER_SNAPSHOT_SCHEDULE_H

#include <stdbool.h>
#include <stdint.h>

/* Names a snapshot alike on all ranks, though versions may repeat, and rises with each. A rank that
 * has restarted agrees with the others again from the next version that is higher than any yet. */
typedef struct snapshot_key {
    int64_t highest; /* version so far */
    uint64_t since;  /* snapshots since that was first reached */
    int64_t version;
} snapshot_key;

#define SNAPSHOT_KEY_BEFORE_FIRST ((snapshot_key){.highest = INT64_MIN})

snapshot_key schedule_next_key(snapshot_key last, int64_t version);

/* What one rank's thread tells the others. It travels as it is, so it has no padding. */
typedef struct snapshot_state {
    snapshot_key key;
    uint64_t has_job;
    uint64_t serves;               /* it would go on serving its last snapshot to late consumers */
    uint64_t sees_consumer_behind; /* only rank 0's counts */
} snapshot_state;

typedef enum schedule_action {
    SCHEDULE_IDLE,
    SCHEDULE_SEND,    /* every rank has this snapshot */
    SCHEDULE_SKIP,    /* some rank has gone on to a later one */
    SCHEDULE_WAIT,    /* for `lacking_rank`, which has not got that far */
    SCHEDULE_CATCH_UP /* send the last snapshot again, to the consumers that lack it */
} schedule_action;

typedef struct schedule_step {
    schedule_action action;
    int32_t lacking_rank;
    bool joins_next_exchange; /* even with no snapshot to send, */
    bool joins_at_once;       /* and without first waiting for one */
} schedule_step;

/* `states` has one for each of `ranks`. */
schedule_step schedule_decide(const snapshot_state *states, int32_t ranks, int32_t rank);

#endif

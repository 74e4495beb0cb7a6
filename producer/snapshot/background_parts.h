/* The inside of the background: background.c is its life, background_calls.c the caller's side and
 * background_worker.c the worker's.
 *
 * Only the snapshot store's front is ever sent, so consumers keep their mappings and lanes their
 * plans. The caller writes there unless the worker needs it, and otherwise to the back, which the
 * worker brings forward when it is free. */
#ifndef PRODUCER_SNAPSHOT_BACKGROUND_PARTS_H
#define PRODUCER_SNAPSHOT_BACKGROUND_PARTS_H

#include "producer/snapshot/background.h"
#include "producer/snapshot/delivery.h"
#include "producer/snapshot/snapshot.h"

/* Names a snapshot alike on all ranks, though versions may repeat, and rises with each. A rank that
 * has restarted agrees with the others again from the next version that is higher than any yet. */
typedef struct job_key {
    int64_t highest; /* version so far */
    uint64_t since;  /* snapshots since that was first reached */
    int64_t version;
} job_key;

/* A snapshot that awaits its outcome. */
typedef struct job {
    wsync_delivery *delivery; /* NULL if there is no job */
    job_key key;
    uint64_t number; /* of the jobs of this rank, from 1 */
    uint64_t revision;
    bool is_disjoint;   /* the caller's tensors shared no memory, unless they were tied */
    uint32_t consumers; /* that must commit it */
    snapshot_store_side side;
    wsync_device gpu;
    wsync_error failure; /* why it cannot be sent, which the other ranks must learn */
    bool is_told;        /* the caller has had that failure */
} job;

/* What changes when a snapshot has other tensors than the last. */
typedef struct refit {
    source listed; /* its id is 0 if nothing changes */
    snapshot_store_segment *retired;
} refit;

/* What each rank's worker says before each step. */
typedef struct snapshot_state {
    job_key key;
    uint64_t has_job;
    uint64_t serves; /* it would go on serving the last snapshot */
    uint64_t sees_consumer_behind;
} snapshot_state;

typedef struct background {
    wsync_producer *producer;
    pthread_t thread;

    /* The caller's. */
    bool is_active;
    resources callers; /* has no channel */
    job_key last_key;
    job written;
    bool is_adding;
    /* Also the worker's, while `is_forwarding`. */
    snapshot copies;

    /* The worker's, and the caller's while it is not active. */
    wsync_stream stream;
    job current;
    int64_t taken_at;
    refit due;
    snapshot_state *rank_states;
    job sent; /* the last that was, or that failed in the attempt; its delivery is not its own */
    bool attends;      /* the other ranks expect it at the next poll, even with no job */
    bool is_expected;  /* and at once */
    atomic_bool unset; /* what its waiter heeds, so that a cancel is left for the caller */

    /* Under the lock, which is taken after the event loop's. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    job pending;
    refit pending_refit;
    uint64_t newest;   /* the number of the last job that was handed over, */
    uint64_t in_front; /* and of the last that the worker took */
    bool holds_front;  /* the worker does */
    bool wants_front;  /* the caller does */
    bool is_forwarding;
    bool is_servable; /* the front is the producer's latest update */
    bool is_resting;  /* the worker touches nothing until there is a job */
    stop_reason stopping;
    int64_t closed_at;
    atomic_bool drops_forwarding;
    atomic_bool ends;
} background;

/* Makes the background if need be, and hands the producer to its worker. */
WSYNC_MUST_USE wsync_status background_activate(wsync_producer *producer, wsync_error *error);
/* With the lock held, on the caller's thread: lets go of it to call the observer, and fails if
 * the wait is cancelled. What the caller waits for ends by the worker's own deadlines. */
WSYNC_MUST_USE wsync_status background_check_caller(background *self, wsync_error *error);
/* With the lock held: makes the worker look again, wherever it waits. */
void background_notify(background *self);

void *background_work(void *context);

/* These leave no job. The first does nothing if there is none. */
void job_supersede(job *self);
void job_settle(job *self, const wsync_error *outcome, wsync_report *report);

/* Makes `self` the two changes together, and leaves `later` zeroed. */
void refit_absorb(refit *self, refit *later);

#endif

/* A trainer of several ranks and some engines, as the real pure modules under models of their
 * drivers, with no socket, thread or clock. A seed decides everything: first come faults, and then
 * a calm in which all must converge. */
#ifndef TESTS_SIMULATION_WORLD_H
#define TESTS_SIMULATION_WORLD_H

#include "consumer/atomic/spare_owner.h"
#include "consumer/machine/machine.h"
#include "producer/machine/machine.h"
#include "producer/snapshot/schedule.h"
#include "tests/simulation/group.h"
#include "tests/simulation/paths.h"

enum {
    MOST_RANKS = MOST_MEMBERS,
    MOST_ENGINES = 5,
    MOST_CHUNKS = 5,
    MOST_SLOTS = 3,
    MOST_QUEUED = 64,
    MOST_ATTEMPTS = 1024,
    ROUTE_GENERATION = 1
};

#define STEP (20 * MILLISECOND)
#define TIMEOUT (600 * MILLISECOND)
#define ACCEPT_TIMEOUT (2 * TIMEOUT)

/* Mistakes that a test can plant, to see that they are caught. */
typedef enum planted_bug {
    NO_BUG,
    EARLY_ACK,            /* an engine acks when its read starts */
    EARLY_REFILL,         /* a rank waits for the quickest reader alone */
    COMMIT_WITHOUT_GRANT, /* an engine takes the producer's silence for a grant */
    WRITE_BEFORE_ACCEPT,
    REPLICAS_IGNORED,  /* the producer is not told of them */
    BASE_UNCHECKED,    /* any engine takes a partial update */
    FOLLOWERS_UNASKED, /* an engine commits without the other ranks' grants */
    DEADLINES_IGNORED, /* a rank's clock stands still while it sends */
    NEWCOMERS_IGNORED, /* a consumer that holds nothing passes for one that holds the latest */
    NEVER_WITHDRAWN,   /* a catch-up stays on offer although a newer snapshot waits */
    WITHDRAWAL_ABORTS, /* and so fails consumers that have taken the offer */
    FRONT_OVERWRITTEN, /* the trainer writes the snapshot that is being sent */
    SCHEDULE_IGNORED,  /* a rank sends its snapshot whichever the others have */
    SPARE_UNGUARDED,   /* the receive thread does not wait for the spare */
    POLL_VOTES_IGNORED,
    END_VOTES_IGNORED,
    DIRTY_ENGINE_HIDDEN,  /* the producer is told only of the spare */
    FALLBACK_SKIPS_CHUNK, /* an engine asks for the chunks after the one that it needs */
    BUG_COUNT
} planted_bug;

/* One that can fail during an update. */
#define SIMULATED_TRANSPORT TRANSPORT_NCCL

/* ---- Connections ---- */

typedef struct letter {
    message *sent;
    blob bytes; /* that its spans point into */
    int64_t due;
} letter;

typedef struct mailbox {
    size_t first;
    size_t count;
    letter letters[MOST_QUEUED];
} mailbox;

/* Between one engine and one rank. */
typedef struct wire {
    struct world *world;
    channel_peer address; /* of the present connection */
    int64_t down_until;
    int64_t held_until; /* a partition delays everything */
    int64_t engine_ticks_at;
    mailbox to_rank;
    mailbox to_engine;
} wire;

/* What one rank's part of a model holds: for each chunk, the number of the step that wrote it. */
typedef struct contents {
    uint64_t steps[MOST_CHUNKS];
} contents;

/* One call of publish, which every rank makes. Its number is its revision. */
typedef struct attempt {
    int64_t version;
    bool is_snapshot;
    bool partial; /* only the first chunk travels */
    bool was_withdrawn;
    uint64_t last_full; /* of the attempts so far */
    contents truth;
} attempt;

/* ---- The trainer ---- */

typedef enum rank_call {
    CALL_OF_STATES,
    CALL_OF_HEADERS,
    CALL_OF_PRESENCE,
    CALL_OF_CONSUMER_LIST,
    CALL_OF_OUTCOMES,
    CALL_OF_REPORT
} rank_call;

typedef struct slot {
    uint64_t fill; /* differs each time that it is written */
    uint64_t step;
} slot;

typedef struct accepted_list {
    uint64_t epoch;
    uint64_t update;
    uint64_t ids[MOST_ENGINES];
    size_t count;
} accepted_list;

typedef enum publish_stage {
    PUBLISH_OVER,
    PUBLISH_EXCHANGING,
    PUBLISH_CONFIRMING,
    PUBLISH_OFFERING,
    PUBLISH_SHARING_LIST,
    PUBLISH_SENDING,
    PUBLISH_ADDING_UP,
    PUBLISH_SHARING_REPORT
} publish_stage;

typedef struct rank_publish {
    uint64_t attempt;
    const contents *source;
    bool catches_up;
    bool has_failed;

    publish_stage stage;
    bool was_offered;
    bool resumes;
    int64_t began_at; /* this round, or when it last had a reason to last longer */
    accepted_list accepted;
} rank_publish;

typedef struct simulated_job {
    uint64_t attempt; /* 0 for no job */
    snapshot_key key;
    bool is_in_back;
} simulated_job;

typedef enum thread_stage {
    THREAD_BETWEEN_STEPS,
    THREAD_COPYING,
    THREAD_EXCHANGING,
    THREAD_SENDING
} thread_stage;

/* The fields are named as in producer/snapshot/thread.c. */
typedef struct rank_snapshots {
    contents front, back;
    snapshot_key last_key;
    simulated_job written, pending, current;
    uint64_t sent;
    thread_stage stage;
    int64_t taken_at;
    snapshot_state told;
    schedule_step step;
    bool holds_front, wants_front, is_outdated, is_servable, is_resting;
    bool is_copying, stops_copying;
    bool is_stopping, stops_for_partial;
} rank_snapshots;

typedef enum caller_stage {
    CALLER_TRAINING,
    CALLER_CLAIMING,
    CALLER_WRITING,
    CALLER_STOPPING,
    CALLER_PUBLISHING
} caller_stage;

typedef struct trainer_rank {
    struct world *world;
    size_t index;
    int64_t stopped_until;
    int64_t ticks_at;
    int64_t worked_at;  /* on an update */
    int64_t arrived_at; /* for the first collective call of a step; 0 once that is over */
    bool may_retry;     /* that call, in a new group */
    uint64_t attempt;   /* that it is in, or has returned from */
    caller_stage stage;
    rank_publish publish;
    rank_snapshots snapshots;
    slot slots[MOST_SLOTS];
    settings values;
    producer_machine machine;
} trainer_rank;

/* ---- The engines ---- */

typedef enum input_stage {
    INPUT_POLLING,
    INPUT_AWAITING_SPARE,
    INPUT_JOINING,
    INPUT_READING,
    INPUT_COMMITTING
} input_stage;

/* A copy out of a slot, which takes time. */
typedef struct reading {
    uint64_t started; /* chunks */
    bool is_running;
    int64_t ends_at;
    uint64_t fill;
} reading;

typedef enum atomic_stage {
    ATOMIC_SERVING,
    ATOMIC_FORMING,
    ATOMIC_VOTING,
    ATOMIC_CONFIRMING,
    ATOMIC_APPLYING,
    ATOMIC_VOTING_ON_END,
    ATOMIC_CONFIRMING_END
} atomic_stage;

typedef struct atomic_engine {
    simulated_group *group;
    int64_t poll_gap;
    int64_t poll_wait;
    int64_t stuck_until;

    spare_owner owner;
    uint64_t last_filled; /* the attempt */
    bool has_full, full_is_new;
    bool has_failure; /* for the next poll */

    atomic_stage stage;
    int64_t since; /* the stage began */
    int64_t polled_at;
    bool is_cancelled;
    uint64_t taken; /* the attempt that it applies */
    uint64_t copied;
    uint64_t served;
    contents model[MOST_RANKS];
    replica_vote vote;
    replica_vote votes[MOST_MEMBERS];
    consumer_machine machine;
} atomic_engine;

typedef struct engine {
    int64_t stopped_until;
    int64_t stuck_until; /* the thread that reads the producer; its progress thread goes on */
    input_stage stage;
    size_t joined; /* ranks whose offers it has accepted */
    bool has_attached;
    int64_t began_at; /* or last woke */
    int64_t waited_since;
    reading readings[MOST_RANKS];
    bool is_cut_off[MOST_RANKS]; /* that rank's transport brings it nothing more in this update */
    bool is_torn;                /* a slot changed under a read of this update */
    contents memory[MOST_RANKS]; /* the model, or the spare if it is atomic */
    uint64_t newest;             /* attempt that it has served since it started */
    settings values;
    atomic_engine atomic;
    consumer_machine machines[MOST_RANKS];
    wire wires[MOST_RANKS];
} engine;

/* ---- A run ---- */

typedef struct world {
    uint64_t random;
    planted_bug bug;
    int64_t now;
    bool has_faults; /* at present */
    bool never_has_faults;
    bool is_calm;
    bool awaits_late_joiner; /* so nothing more is published */
    bool uses_codec;
    uint64_t last_id;
    char violation[256]; /* the first; "" for none */
    tally counted;

    size_t rank_count;
    size_t engine_count;
    uint64_t chunks;
    uint64_t slots;
    uint64_t snapshot_eighths; /* of the publishes */
    trainer_rank ranks[MOST_RANKS];
    simulated_group rank_group;
    engine engines[MOST_ENGINES];
    simulated_group replica_groups[MOST_ENGINES];

    uint64_t attempt;
    int64_t next_publish;
    bool has_restarted;              /* the whole trainer, since the last attempt */
    bool has_rank_restarted;         /* some rank */
    bool was_declined;               /* by an atomic engine, which is not offered it again */
    attempt attempts[MOST_ATTEMPTS]; /* from 1 */
} world;

/* Gives NULL, or the first rule that was broken. Adds to `total`. */
const char *world_run(uint64_t seed, planted_bug bug, tally *total);

PRINTF_LIKE(2) void world_violate(world *self, const char *format, ...);

/* A number below `count`, by SplitMix64. */
static inline uint64_t world_pick(world *self, uint64_t count) {
    uint64_t mixed = self->random += UINT64_C(0x9e3779b97f4a7c15);
    mixed = (mixed ^ mixed >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    mixed = (mixed ^ mixed >> 27) * UINT64_C(0x94d049bb133111eb);
    return (mixed >> 32) * count >> 32;
}

static inline bool world_has_fault(world *self, uint64_t rarity) {
    return self->has_faults && world_pick(self, rarity) == 0;
}

static inline void world_count(world *self, counted_path path, bool is_reached) {
    self->counted.reached[path] += is_reached;
}

static inline uint64_t attempt_chunks(const world *self, bool partial) {
    return partial ? 1 : self->chunks;
}

/* The longest that a round of an update may keep either side, however its peers behave. */
static inline int64_t world_longest_update(const world *self) {
    return ACCEPT_TIMEOUT + (int64_t)(2 * self->chunks + 8) * TIMEOUT;
}

/* wire.c */
outbox wire_outbox_of_engine(wire *self);
outbox wire_outbox_of_rank(trainer_rank *self);
/* Loses what has not arrived, and refuses sends for a while. */
void wire_reset(wire *self, int64_t duration);
void wire_destroy(wire *self);

/* The next message that has arrived, or NULL. It is valid until the next send to that mailbox. */
static inline const message *wire_receive(const wire *self, mailbox *box) {
    const letter *next = &box->letters[box->first];
    if (box->count == 0 || self->world->now < LARGER(next->due, self->held_until)) {
        return NULL;
    }
    box->first = (box->first + 1) % MOST_QUEUED;
    box->count--;
    return next->sent;
}

/* trainer.c */
void trainer_start_rank(world *self, size_t rank);
void trainer_step(world *self);
/* Whether every rank keeps the last attempt for consumers that lack it. */
bool trainer_serves(const world *self);

/* publish.c */
group_result rank_arrive(trainer_rank *self, gather call, bool insists);
/* Only the first four fields of `terms` are given. */
void rank_publish_begin(trainer_rank *self, rank_publish terms);
/* Gives whether it is over. */
bool rank_publish_step(trainer_rank *self);
/* The memory that consumers read is used for something else. */
void rank_reuse_slots(trainer_rank *self);

/* snapshots.c. The first two give false while the caller must wait. */
bool rank_snapshots_write(trainer_rank *self);
bool rank_snapshots_stop(trainer_rank *self, bool for_partial);
void rank_snapshots_submit(trainer_rank *self);
bool rank_snapshots_should_withdraw(const trainer_rank *self);
void rank_snapshots_step(trainer_rank *self);

/* engine.c */
void engine_start(world *self, engine *started);
void engine_step(world *self, engine *stepped);

/* atomic.c */
void atomic_engine_start(world *all, engine *self);
void atomic_engine_step(world *all, engine *self);
/* For the receive thread. The first gives whether it may write. */
bool atomic_engine_await_spare(world *all, engine *self);
void atomic_engine_end_fill(world *all, engine *self);

#endif

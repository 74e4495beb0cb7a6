/* A trainer of several ranks and some engines, as the real state machines under models of their
 * drivers, with no socket, thread or clock. A seed decides everything: first come faults, and then
 * a calm in which all must converge. */
#ifndef TESTS_SIMULATION_WORLD_H
#define TESTS_SIMULATION_WORLD_H

#include "consumer/machine/machine.h"
#include "producer/machine/machine.h"

enum {
    MOST_RANKS = 3,
    MOST_ENGINES = 5,
    MOST_CHUNKS = 5,
    MOST_SLOTS = 3,
    MOST_QUEUED = 64,
    MOST_ATTEMPTS = 2048,
    ROUTE_GENERATION = 1
};

#define STEP (20 * MILLISECOND)
#define TIMEOUT (600 * MILLISECOND)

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
    BUG_COUNT
} planted_bug;

typedef struct letter {
    blob bytes;
    int64_t due;
} letter;

typedef struct mailbox {
    letter letters[MOST_QUEUED];
    size_t first;
    size_t count;
} mailbox;

/* Between one engine and one rank. */
typedef struct wire {
    struct world *world;
    channel_peer address; /* of the present connection */
    int64_t down_until;
    int64_t held_until; /* a partition delays everything */
    mailbox to_rank;
    mailbox to_engine;
} wire;

/* What one rank's part of a model holds: for each chunk, the number of the step that wrote it. */
typedef struct contents {
    uint64_t steps[MOST_CHUNKS];
} contents;

typedef struct slot {
    uint64_t fill; /* differs each time that it is written */
    uint64_t step;
} slot;

typedef struct trainer_rank {
    struct world *world;
    size_t index;
    settings values;
    producer_machine machine;
    int64_t stopped_until;
    uint64_t attempt; /* that it is in, or has finished */
    bool is_sending;
    int64_t began_at; /* or last woke */
    slot slots[MOST_SLOTS];
    uint64_t consumer_list[MOST_ENGINES];
    size_t consumer_list_count;
} trainer_rank;

typedef enum engine_phase {
    ENGINE_SERVING,
    ENGINE_JOINING,
    ENGINE_READING,
    ENGINE_COMMITTING
} engine_phase;

/* A copy out of a slot, which takes time. */
typedef struct reading {
    uint64_t started; /* chunks */
    bool is_running;
    int64_t ends_at;
    uint64_t fill;
} reading;

typedef struct engine {
    settings values;
    consumer_machine machines[MOST_RANKS];
    wire wires[MOST_RANKS];
    int64_t stopped_until;
    int64_t stuck_until; /* its progress thread goes on */
    engine_phase phase;
    size_t joined; /* ranks whose offers it has accepted */
    bool has_attached;
    int64_t began_at; /* or last woke */
    int64_t waited_since;
    reading readings[MOST_RANKS];
    bool is_torn; /* a slot changed under a read of this update */
    contents memory[MOST_RANKS];
} engine;

/* One publish. */
typedef struct attempt {
    uint64_t epoch;
    uint64_t update;
    int64_t version;
    bool partial;       /* only the first chunk travels */
    uint64_t last_full; /* of the attempts so far */
    contents truth;
} attempt;

typedef struct tally {
    uint64_t faults;
    uint64_t attempts;
    uint64_t commits;
    uint64_t failures; /* of an engine's update */
} tally;

typedef struct world {
    uint64_t random;
    planted_bug bug;
    int64_t now;
    bool is_calm;
    uint64_t last_id;
    char violation[256]; /* the first; "" for none */
    tally counted;

    size_t rank_count;
    size_t engine_count;
    uint64_t chunks;
    uint64_t slots;
    trainer_rank ranks[MOST_RANKS];
    engine engines[MOST_ENGINES];

    attempt attempts[MOST_ATTEMPTS]; /* from 1 */
    uint64_t attempt;
    bool is_void; /* a rank has failed the present attempt for all */
    bool has_consumer_list;
    int64_t next_publish;
} world;

/* Gives NULL, or the first rule that was broken. Adds to `total`. */
const char *world_run(uint64_t seed, planted_bug bug, tally *total);

uint64_t world_pick(world *self, uint64_t count);
PRINTF_LIKE(2) void world_violate(world *self, const char *format, ...);

outbox wire_outbox_of_engine(wire *self);
outbox wire_outbox_of_rank(trainer_rank *self);
/* The decoded message is valid until the next send. */
bool wire_receive(wire *self, mailbox *box, message *received);
/* Loses what has not arrived, and refuses sends for a while. */
void wire_reset(wire *self, int64_t duration);
void wire_destroy(wire *self);

void trainer_start_rank(world *self, size_t rank);
void trainer_step(world *self);

void engine_start(world *self, engine *started);
void engine_step(world *self, engine *stepped);

static inline uint64_t attempt_chunks(const world *self, bool partial) {
    return partial ? 1 : self->chunks;
}

/* The longest that an update may keep either side, however its peers behave. */
static inline int64_t world_longest_update(const world *self) {
    return self->ranks[0].values.accept_timeout + (int64_t)(2 * self->chunks + 8) * TIMEOUT;
}

#endif

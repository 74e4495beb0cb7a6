/* A run: its processes, its faults, and the rules that must hold after every step. */
#include "tests/simulation/world.h"

#include <stdarg.h>
#include <stdio.h>

/* A consumer that has failed often is not offered a catch-up for this long. */
#define LONGEST_RETRY (30 * SECOND)

void world_violate(world *self, const char *format, ...) {
    if (self->violation[0] == '\0') {
        va_list arguments;
        va_start(arguments, format);
        (void)vsnprintf(self->violation, sizeof(self->violation), format, arguments);
        va_end(arguments);
    }
}

static void start_replica(world *self, size_t first, size_t ranks, const settings *common) {
    bool is_atomic = world_pick(self, 2) == 0;
    int64_t poll_gap = (int64_t)(1 + world_pick(self, 16)) * STEP;
    int64_t poll_wait = world_pick(self, 4) == 0 ? 3 * STEP : 0;
    self->replica_groups[first].size = ranks;
    for (size_t rank = 0; rank < ranks; rank++) {
        engine *started = &self->engines[first + rank];
        settings *values = &started->values;
        *values = *common;
        values->atomic = is_atomic;
        values->rank = (int32_t)rank;
        values->world_size = (int32_t)ranks;
        (void)snprintf(values->replica, sizeof(values->replica), "replica-%zu", first);
        (void)snprintf(values->name, sizeof(values->name), "engine-%zu", first + rank);
        started->atomic.group = &self->replica_groups[first];
        started->atomic.poll_gap = poll_gap;
        started->atomic.poll_wait = poll_wait;
        engine_start(self, started);
    }
}

static void start_trainer(world *self) {
    for (size_t rank = 0; rank < self->rank_count; rank++) {
        trainer_start_rank(self, rank);
    }
    self->has_restarted = true;
}

static void start_processes(world *self) {
    static const uint64_t snapshot_eighths[] = {0, 0, 4, 7, 8};
    self->rank_count = self->rank_group.size = 1 + world_pick(self, MOST_RANKS);
    self->engine_count = 1 + world_pick(self, MOST_ENGINES);
    self->chunks = 1 + world_pick(self, MOST_CHUNKS);
    self->slots = 1 + world_pick(self, MOST_SLOTS);
    self->snapshot_eighths = snapshot_eighths[world_pick(self, COUNT_OF(snapshot_eighths))];
    settings common = {.transport = TRANSPORT_AUTO,
                       .timeout = TIMEOUT,
                       .accept_timeout = ACCEPT_TIMEOUT,
                       .accept_grace = TIMEOUT / 2};
    common.consumers = 1 + (uint32_t)world_pick(self, self->engine_count);
    common.snapshots = world_pick(self, 4) == 0 ? 1 : 2;
    for (size_t first = 0; first < self->engine_count;) {
        size_t ranks = 1 + world_pick(self, SMALLER(MOST_MEMBERS, self->engine_count - first));
        start_replica(self, first, ranks, &common);
        first += ranks;
    }
    for (size_t rank = 0; rank < self->rank_count; rank++) {
        self->ranks[rank].world = self;
        self->ranks[rank].index = rank;
        self->ranks[rank].values = common;
        self->ranks[rank].values.rank = (int32_t)rank;
    }
    start_trainer(self);
}

/* Gives the time at which the fault is over. */
static int64_t inject_fault(world *self) {
    static const wsync_error cancel = {.status = WSYNC_ERR_CANCELLED, .message = "cancelled"};
    engine *victim = &self->engines[world_pick(self, self->engine_count)];
    size_t rank = world_pick(self, self->rank_count);
    int64_t duration = (int64_t)world_pick(self, 3 * TIMEOUT / STEP) * STEP;
    bool hits_atomic_engine = victim->values.atomic && world_pick(self, 2) == 0;
    world_count(self, FAULTS, true);
    switch (world_pick(self, 8)) {
    case 0:
        engine_start(self, victim);
        return self->now;
    case 1:
        if (self->rank_count == 1 || world_pick(self, 2) == 0) {
            start_trainer(self);
        } else {
            trainer_start_rank(self, rank);
        }
        return self->now;
    case 2:
        return victim->stopped_until = self->now + duration;
    case 3:
        /* Sometimes for longer than any update may take. */
        return *(hits_atomic_engine ? &victim->atomic.stuck_until : &victim->stuck_until) =
                   self->now + (world_pick(self, 8) == 0 ? 8 : 1) * duration;
    case 4:
        return self->ranks[rank].stopped_until = self->now + duration;
    case 5:
        return victim->wires[rank].held_until = self->now + duration;
    case 6:
        wire_reset(&victim->wires[rank], duration / 4);
        return self->now + duration / 4;
    default:
        if (hits_atomic_engine) {
            victim->atomic.is_cancelled = true;
        } else {
            consumer_machine_fail(victim->machines, &cancel);
        }
        return self->now;
    }
}

/* The attempt that the engine says it serves; 0 if it serves none. */
static uint64_t served_by(const engine *asked) {
    if (asked->values.atomic) {
        return asked->atomic.machine.state == WSYNC_READY ? asked->atomic.served : 0;
    }
    return asked->machines->state == WSYNC_READY ? asked->machines->held_revision : 0;
}

static bool holds(const world *self, const consumer_machine *machine, const contents *memory,
                  uint64_t number) {
    const attempt *claimed = &self->attempts[number];
    bool is_exact = number != 0 && claimed->version == machine->version;
    for (size_t rank = 0; is_exact && rank < self->rank_count; rank++) {
        is_exact = memcmp(&memory[rank], &claimed->truth, sizeof(contents)) == 0;
    }
    return is_exact || machine->state != WSYNC_READY;
}

static void check_engine(world *self, engine *checked) {
    const atomic_engine *atomic = &checked->atomic;
    if (!holds(self, checked->machines, checked->memory, checked->machines->held_revision) ||
        !holds(self, &atomic->machine, atomic->model, atomic->served)) {
        world_violate(self, "%s does not hold the version that it names", checked->values.name);
    }
    uint64_t served = served_by(checked);
    checked->newest = LARGER(checked->newest, served);
    for (const engine *sibling = checked - checked->values.rank; sibling < checked; sibling++) {
        if (served != 0 && served_by(sibling) != 0 && served_by(sibling) != served) {
            world_violate(self, "the ranks of %s serve different versions",
                          checked->values.replica);
        }
    }
}

static void step(world *self) {
    self->now += STEP;
    trainer_step(self);
    for (size_t i = 0; i < self->engine_count; i++) {
        engine_step(self, &self->engines[i]);
    }
    for (size_t i = 0; i < self->engine_count; i++) {
        check_engine(self, &self->engines[i]);
    }
}

/* A trainer that waits goes on publishing, and every engine must get one of its new versions. One
 * that does not wait stops, and every engine must end on its last. */
static bool has_converged(const world *self, uint64_t first_calm_attempt) {
    bool has_stopped = self->snapshot_eighths > 0;
    for (const engine *each = self->engines; each < self->engines + self->engine_count; each++) {
        if (has_stopped ? served_by(each) != self->attempt : each->newest < first_calm_attempt) {
            return false;
        }
    }
    return !has_stopped || trainer_serves(self);
}

static void converge(world *self, int64_t faults_end, const char *otherwise) {
    int64_t deadline = faults_end + 2 * world_longest_update(self) +
                       (self->snapshot_eighths > 0 ? LONGEST_RETRY : 0);
    for (uint64_t first = self->attempt + 1;
         self->violation[0] == '\0' && (!has_converged(self, first) || self->now < faults_end);) {
        step(self);
        if (self->now > deadline) {
            world_violate(self, "%s", otherwise);
        }
    }
}

static void play(world *self) {
    self->never_has_faults = world_pick(self, 16) == 0;
    self->has_faults = !self->never_has_faults;
    uint64_t rarity = 5 + world_pick(self, 60);
    int64_t calm_at = self->now + (SECOND << world_pick(self, 4));
    int64_t faults_end = calm_at;
    while (self->now < calm_at && self->violation[0] == '\0') {
        int64_t ends_at = world_has_fault(self, rarity) ? inject_fault(self) : 0;
        faults_end = LARGER(faults_end, ends_at);
        step(self);
    }
    self->is_calm = true;
    self->has_faults = false;
    for (size_t i = 0; i < self->engine_count; i++) {
        self->engines[i].atomic.is_cancelled = false;
    }
    /* A collective call can still time out just after a stopped rank has woken. */
    converge(self, faults_end + 4 * STEP,
             "the engines do not converge once the faults have stopped");
    if (self->snapshot_eighths > 0 && self->violation[0] == '\0') {
        self->awaits_late_joiner = true;
        self->never_has_faults = false;
        engine_start(self, &self->engines[world_pick(self, self->engine_count)]);
        converge(self, self->now, "a late joiner does not get the newest version");
        world_count(self, LATE_JOINERS_AFTER_THE_LAST_PUBLISH, true);
    }
}

const char *world_run(uint64_t seed, planted_bug bug, tally *total) {
    static world self;
    memset(&self, 0, sizeof(self));
    self.random = seed;
    self.bug = bug;
    self.now = SECOND;
    self.counted = *total;
    self.uses_codec = seed % 64 == 0;
    start_processes(&self);
    play(&self);
    *total = self.counted;
    for (size_t rank = 0; rank < self.rank_count; rank++) {
        producer_machine_destroy(&self.ranks[rank].machine);
        for (size_t i = 0; i < self.engine_count; i++) {
            consumer_machine_destroy(&self.engines[i].machines[rank]);
            wire_destroy(&self.engines[i].wires[rank]);
        }
    }
    for (size_t i = 0; i < self.engine_count; i++) {
        consumer_machine_destroy(&self.engines[i].atomic.machine);
    }
    return self.violation[0] != '\0' ? self.violation : NULL;
}

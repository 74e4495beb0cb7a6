/* The trainer's calls, as in producer/update.c, and each rank's progress thread. The ranks train
 * together, so none makes its next call before all have returned from the last. */
#include "tests/simulation/world.h"

void trainer_start_rank(world *self, size_t rank) {
    trainer_rank *started = &self->ranks[rank];
    producer_machine_destroy(&started->machine);
    producer_machine_init(&started->machine, &started->values, ++self->last_id,
                          wire_outbox_of_rank(started));
    started->attempt = self->attempt;
    started->stage = CALLER_TRAINING;
    started->ticks_at = started->arrived_at = 0;
    rank_reuse_slots(started);
    started->publish = (rank_publish){0};
    started->snapshots =
        (rank_snapshots){.last_key = SNAPSHOT_KEY_BEFORE_FIRST, .is_resting = true};
    simulated_group_leave(&self->rank_group, rank);
    self->has_rank_restarted = true;
    for (size_t i = 0; i < self->engine_count; i++) {
        wire_reset(&self->engines[i].wires[rank], (int64_t)world_pick(self, 10) * STEP);
    }
}

bool trainer_serves(const world *self) {
    bool serves = !self->rank_group.is_broken;
    for (size_t rank = 0; rank < self->rank_count; rank++) {
        const rank_snapshots *kept = &self->ranks[rank].snapshots;
        serves &= kept->is_servable && kept->sent == self->attempt;
    }
    return serves;
}

/* A version may come again with other weights, and a successor may resume from an earlier step.
 * A rank that has restarted alone can agree with the others only on a version that is new. */
static void plan_attempt(world *self) {
    const attempt *last = &self->attempts[self->attempt];
    attempt *next = &self->attempts[++self->attempt];
    bool repeats = !self->has_rank_restarted && !self->is_calm && world_pick(self, 4) == 0;
    *next = *last;
    next->version = self->has_restarted ? (int64_t)world_pick(self, 4) : last->version + !repeats;
    next->is_snapshot = world_pick(self, self->is_calm ? 1 : 8) < self->snapshot_eighths;
    next->partial = !next->is_snapshot && self->ranks[0].machine.latest != 0 && !self->is_calm &&
                    world_pick(self, 4) == 0;
    next->was_withdrawn = false;
    for (uint64_t chunk = 0; chunk < attempt_chunks(self, next->partial); chunk++) {
        next->truth.steps[chunk] = self->attempt;
    }
    /* Every partial update has the same tensors. */
    next->last_full = next->partial ? last->last_full : self->attempt;
    self->has_restarted = self->has_rank_restarted = self->was_declined = false;
    world_count(self, PUBLISHES, true);
}

static void return_from_call(world *self, trainer_rank *rank) {
    rank->stage = CALLER_TRAINING;
    /* Long pauses give catch-ups their turn. */
    bool pauses = self->snapshot_eighths > 0 && !self->is_calm && world_pick(self, 3) == 0;
    self->next_publish = self->now + (int64_t)world_pick(self, pauses ? 100 : 10) * STEP;
}

static void step_caller(world *self, trainer_rank *rank) {
    const attempt *called = &self->attempts[self->attempt];
    if (rank->stage == CALLER_TRAINING && rank->attempt != self->attempt &&
        world_pick(self, 2) == 0) {
        rank->attempt = self->attempt;
        rank->stage = called->is_snapshot ? CALLER_CLAIMING : CALLER_STOPPING;
    }
    if (rank->stage == CALLER_CLAIMING && rank_snapshots_write(rank)) {
        rank->stage = CALLER_WRITING;
    }
    if (rank->stage == CALLER_WRITING && world_pick(self, 2) == 0) {
        rank_snapshots_submit(rank);
        return_from_call(self, rank);
    }
    if (rank->stage == CALLER_STOPPING && rank_snapshots_stop(rank, called->partial)) {
        rank_publish_begin(rank,
                           (rank_publish){.attempt = rank->attempt, .source = &called->truth});
        rank->stage = CALLER_PUBLISHING;
    }
    if (rank->stage == CALLER_PUBLISHING && rank_publish_step(rank)) {
        return_from_call(self, rank);
    }
}

static void attend(world *self, trainer_rank *rank) {
    bool is_due = self->now >= rank->ticks_at || !producer_machine_settled(&rank->machine);
    for (size_t i = 0; i < self->engine_count; i++) {
        wire *line = &self->engines[i].wires[rank->index];
        for (const message *received; (received = wire_receive(line, &line->to_rank)) != NULL;) {
            producer_machine_receive(&rank->machine, line->address, received, self->now);
            is_due = true;
        }
    }
    if (is_due && (self->bug != DEADLINES_IGNORED || rank->publish.stage != PUBLISH_SENDING)) {
        rank->ticks_at = producer_machine_tick(&rank->machine, self->now);
    }
}

/* In the calm a snapshot is the last one, as long as it can still reach every engine. */
static bool wants_to_publish(const world *self) {
    if (!self->is_calm || self->snapshot_eighths == 0) {
        return true;
    }
    bool is_on_its_way = false;
    for (size_t rank = 0; rank < self->rank_count; rank++) {
        const rank_snapshots *kept = &self->ranks[rank].snapshots;
        is_on_its_way |= kept->pending.attempt != 0 || kept->current.attempt != 0;
    }
    return !self->awaits_late_joiner && !is_on_its_way &&
           (self->was_declined || !trainer_serves(self));
}

void trainer_step(world *self) {
    bool all_train = true;
    for (trainer_rank *rank = self->ranks; rank < self->ranks + self->rank_count; rank++) {
        bool is_stopped = self->now < rank->stopped_until;
        if (is_stopped) {
            rank->publish.began_at = self->now;
        } else {
            attend(self, rank);
            step_caller(self, rank);
            rank_snapshots_step(rank);
        }
        all_train &=
            rank->stage == CALLER_TRAINING && rank->attempt == self->attempt && !is_stopped;
    }
    if (all_train && self->now >= self->next_publish && self->attempt + 1 < MOST_ATTEMPTS &&
        wants_to_publish(self)) {
        plan_attempt(self);
    }
}

/* One rank's snapshot thread and its two buffers, as in producer/snapshot/thread.c. */
#include "tests/simulation/world.h"

static bool has_job(const rank_snapshots *self) {
    return self->current.attempt != 0;
}

static void supersede(world *all, simulated_job *job) {
    world_count(all, SNAPSHOTS_SUPERSEDED, job->attempt != 0);
    job->attempt = 0;
}

/* ---- On the caller's thread ---- */

bool rank_snapshots_write(trainer_rank *rank) {
    world *all = rank->world;
    rank_snapshots *self = &rank->snapshots;
    bool is_front_taken = (self->holds_front && all->bug != FRONT_OVERWRITTEN) ||
                          (self->pending.attempt != 0 && !self->pending.is_in_back);
    if (self->is_copying || (rank->values.snapshots == 1 && is_front_taken)) {
        self->stops_copying = true;
        self->wants_front = rank->values.snapshots == 1;
        return false;
    }
    self->wants_front = false;
    self->is_servable &= is_front_taken;
    if (self->pending.is_in_back) {
        supersede(all, &self->pending);
    }
    const attempt *called = &all->attempts[rank->attempt];
    self->last_key = schedule_next_key(self->last_key, called->version);
    self->written = (simulated_job){rank->attempt, self->last_key, is_front_taken};
    *(is_front_taken ? &self->back : &self->front) = called->truth;
    return true;
}

void rank_snapshots_submit(trainer_rank *rank) {
    rank_snapshots *self = &rank->snapshots;
    supersede(rank->world, &self->pending);
    self->pending = self->written;
    self->is_outdated = true;
    self->is_servable = false;
}

bool rank_snapshots_stop(trainer_rank *rank, bool for_partial) {
    rank_snapshots *self = &rank->snapshots;
    self->is_stopping = !self->is_resting || self->pending.attempt != 0;
    self->stops_for_partial = for_partial;
    return !self->is_stopping;
}

/* ---- On the thread ---- */

bool rank_snapshots_should_withdraw(const trainer_rank *rank) {
    const rank_snapshots *self = &rank->snapshots;
    bool is_awaited = has_job(self) && self->stops_for_partial;
    return self->is_outdated || self->wants_front || (self->is_stopping && !is_awaited);
}

static void start_exchange(trainer_rank *rank) {
    rank_snapshots *self = &rank->snapshots;
    if (!has_job(self) && !self->step.joins_next_exchange) {
        self->stage = THREAD_BETWEEN_STEPS;
        return;
    }
    bool serves = self->is_servable && !self->wants_front && !self->is_stopping;
    self->told = (snapshot_state){
        self->current.key, has_job(self), serves,
        serves && rank->index == 0 &&
            producer_machine_has_consumer_behind(&rank->machine, rank->world->now)};
    self->step = (schedule_step){0};
    self->stage = THREAD_EXCHANGING;
}

static void await_turn(trainer_rank *rank) {
    rank_snapshots *self = &rank->snapshots;
    self->holds_front = has_job(self);
    if (!has_job(self) && !self->step.joins_next_exchange) {
        self->is_resting = self->pending.attempt == 0;
        self->is_servable &= !self->is_resting;
    }
    if (has_job(self) || self->pending.attempt == 0) {
        start_exchange(rank);
        return;
    }
    self->current = self->pending;
    self->pending.attempt = 0;
    self->taken_at = rank->world->now;
    self->is_outdated = self->stops_copying = false;
    self->holds_front = true;
    self->is_copying = self->current.is_in_back;
    self->stage = THREAD_COPYING;
}

/* The first chunk is copied at once and the rest later, so a copy that is stopped leaves a mix. */
static void bring_to_front(trainer_rank *rank) {
    world *all = rank->world;
    rank_snapshots *self = &rank->snapshots;
    if (self->is_copying && self->stops_copying) {
        world_count(all, SNAPSHOT_COPIES_STOPPED, true);
        supersede(all, &self->current);
        self->holds_front = false;
    } else if (self->is_copying) {
        self->front.steps[0] = self->back.steps[0];
        if (world_pick(all, 2) == 0) {
            return;
        }
        self->front = self->back;
        world_count(all, SNAPSHOTS_COPIED_TO_FRONT, true);
    }
    self->is_copying = false;
    start_exchange(rank);
}

static void start_sending(trainer_rank *rank) {
    world *all = rank->world;
    rank_snapshots *self = &rank->snapshots;
    bool catches_up = !has_job(self);
    if (catches_up) {
        self->holds_front = self->is_servable;
        world_count(all, CATCH_UPS_OVERTAKEN, !self->is_servable);
    } else {
        self->sent = self->current.attempt;
    }
    world_count(all, catches_up ? CATCH_UPS : SNAPSHOTS_SENT, rank->index == 0);
    world_count(all, catches_up ? CATCH_UPS_FROM_SEVERAL_RANKS : SNAPSHOTS_SENT_FROM_SEVERAL_RANKS,
                rank->index == 1);
    rank_publish_begin(rank, (rank_publish){.attempt = self->sent,
                                            .source = &self->front,
                                            .catches_up = catches_up,
                                            .has_failed = !self->holds_front});
    self->stage = THREAD_SENDING;
}

static void exchange_states(trainer_rank *rank) {
    world *all = rank->world;
    rank_snapshots *self = &rank->snapshots;
    snapshot_state states[MOST_RANKS];
    group_result result = rank_arrive(
        rank, (gather){CALL_OF_STATES, &self->told, sizeof(*states), states}, has_job(self));
    if (result == GROUP_WAITING) {
        return;
    }
    self->stage = THREAD_BETWEEN_STEPS;
    if (result == GROUP_FAILED) {
        world_count(all, SNAPSHOT_EXCHANGES_FAILED, true);
        if (all->never_has_faults && !has_job(self)) {
            world_violate(all, "rank %zu waited for a rank that had no reason to come",
                          rank->index);
        }
        self->current.attempt = 0;
        return;
    }
    for (size_t other = 0; all->bug == SCHEDULE_IGNORED && other < all->rank_count; other++) {
        states[other].key = self->told.key;
    }
    self->step = schedule_decide(states, (int32_t)all->rank_count, (int32_t)rank->index);
    schedule_action action = self->step.action;
    world_count(all, SNAPSHOTS_SKIPPED, action == SCHEDULE_SKIP);
    world_count(all, SNAPSHOT_WAITS_FOR_A_RANK, action == SCHEDULE_WAIT);
    if (action == SCHEDULE_SEND || action == SCHEDULE_CATCH_UP) {
        start_sending(rank);
    } else if (action == SCHEDULE_SKIP ||
               (action == SCHEDULE_WAIT && all->now - self->taken_at > ACCEPT_TIMEOUT)) {
        self->current.attempt = 0;
    }
}

static void end_sending(trainer_rank *rank) {
    rank_snapshots *self = &rank->snapshots;
    self->is_servable =
        rank->publish.was_offered && (has_job(self) ? !self->is_outdated : self->is_servable);
    self->holds_front = false;
    self->current.attempt = 0;
    self->stage = THREAD_BETWEEN_STEPS;
}

void rank_snapshots_step(trainer_rank *rank) {
    const rank_snapshots *self = &rank->snapshots;
    if (self->stage == THREAD_BETWEEN_STEPS) {
        await_turn(rank);
    }
    if (self->stage == THREAD_COPYING) {
        bring_to_front(rank);
    }
    if (self->stage == THREAD_EXCHANGING) {
        exchange_states(rank);
    }
    if (self->stage == THREAD_SENDING && rank_publish_step(rank)) {
        end_sending(rank);
    }
}

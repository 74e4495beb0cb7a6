/* An atomic consumer, as in consumer/atomic: its receive thread's turns with the spare, and its
 * engine, which votes with its replica, copies from the spare, and votes again. */
#include "tests/simulation/world.h"

static const wsync_error own_failure = {.status = WSYNC_ERR_ABORTED, .message = "it failed"};

static size_t rank_of(const engine *self) {
    return (size_t)self->values.rank;
}

static void enter(world *all, engine *self, atomic_stage stage) {
    self->atomic.stage = stage;
    self->atomic.since = all->now;
}

void atomic_engine_start(world *all, engine *self) {
    atomic_engine *own = &self->atomic;
    consumer_machine_destroy(&own->machine);
    *own = (atomic_engine){.group = own->group,
                           .poll_gap = own->poll_gap,
                           .poll_wait = own->poll_wait,
                           .since = all->now};
    spare_owner_init(&own->owner, TIMEOUT);
    consumer_machine_init(&own->machine, &self->values, 0, 0, 0, (outbox){0});
    simulated_group_leave(own->group, rank_of(self));
}

/* ---- The receive thread ---- */

bool atomic_engine_await_spare(world *all, engine *self) {
    spare_owner *owner = &self->atomic.owner;
    if (!update_id_is_set(owner->asked)) {
        const offer *taken = &self->machines->taken;
        spare_owner_ask(owner, (update_id){taken->epoch, taken->update}, all->now);
        world_count(all, SPARE_WAITS_FOR_THE_ENGINE, owner->holder == OWNER_ENGINE);
        world_count(all, SPARE_WAITS_FOR_A_POLL, owner->holder == OWNER_NOBODY);
    }
    (void)spare_owner_tick(owner, all->now);
    return owner->holder == OWNER_THREAD || all->bug == SPARE_UNGUARDED;
}

void atomic_engine_end_fill(world *all, engine *self) {
    atomic_engine *own = &self->atomic;
    consumer_machine *lead = self->machines;
    if (lead->outcome.status == WSYNC_OK) {
        own->has_full |= !lead->taken.partial;
        own->full_is_new |= !lead->taken.partial;
        own->last_filled = lead->taken.revision;
        own->has_failure = false;
        spare_owner_fill(&own->owner, FILL_COMPLETE, all->now);
        consumer_machine_confirm(lead, NULL);
        world_count(all, SPARES_FILLED, true);
        return;
    }
    bool is_whole = lead->state == WSYNC_READY;
    own->has_full &= is_whole;
    own->full_is_new &= is_whole;
    own->has_failure |= lead->outcome.status == WSYNC_ERR_MISMATCH;
    spare_owner_fill(&own->owner, is_whole ? FILL_UNTOUCHED : FILL_DIRTY, all->now);
    world_count(all, SPARES_LEFT_DIRTY, !is_whole);
}

/* ---- The engine's poll ---- */

static void show_engine(const world *all, engine *self, bool has_ended) {
    const consumer_machine *shown = &self->atomic.machine;
    if (all->bug != DIRTY_ENGINE_HIDDEN || shown->state != WSYNC_DIRTY) {
        consumer_machine_show_engine(self->machines, shown->state, shown->version, has_ended);
    }
}

/* The real exchanges all look alike, so nothing but their order tells a poll from an end. */
static group_result exchange_votes(world *all, engine *self, planted_bug ignores_others) {
    atomic_engine *own = &self->atomic;
    group_result result = simulated_group_gather(
        own->group, rank_of(self), (gather){0, &own->vote, sizeof(own->vote), own->votes},
        all->now - own->since > TIMEOUT);
    for (size_t rank = 0; all->bug == ignores_others && rank < own->group->size; rank++) {
        own->votes[rank] = own->vote;
    }
    return result;
}

static void vote_in_poll(world *all, engine *self) {
    atomic_engine *own = &self->atomic;
    own->vote = (replica_vote){.waits = all->now - own->polled_at < own->poll_wait};
    if (own->has_failure || own->is_cancelled) {
        replica_vote_set_failure(&own->vote, &own_failure);
        own->has_failure = own->is_cancelled = false;
    } else {
        spare_owner_vote(&own->owner, &own->vote, all->now);
    }
    enter(all, self, ATOMIC_VOTING);
}

static void form_group(world *all, engine *self) {
    atomic_engine *own = &self->atomic;
    group_result result =
        simulated_group_form(own->group, rank_of(self), all->now - own->since > TIMEOUT);
    if (result == GROUP_DONE) {
        vote_in_poll(all, self);
    } else if (result == GROUP_FAILED) {
        /* Here pauses are exact, and may last over half the timeout. Three ranks that each time out
         * and pause in turn would never meet, so once the faults stop they poll again at once. */
        enter(all, self, all->is_calm ? ATOMIC_FORMING : ATOMIC_SERVING);
    }
}

static void take_staged(world *all, engine *self) {
    atomic_engine *own = &self->atomic;
    bool partial = !own->full_is_new && (own->machine.state == WSYNC_READY || !own->has_full);
    own->taken = own->last_filled;
    own->copied = 0;
    consumer_machine_take_local(&own->machine, all->attempts[own->taken].version, partial);
    enter(all, self, ATOMIC_APPLYING);
}

static void decide_poll(world *all, engine *self) {
    atomic_engine *own = &self->atomic;
    group_result result = exchange_votes(all, self, POLL_VOTES_IGNORED);
    if (result == GROUP_WAITING) {
        return;
    }
    poll_verdict verdict = result == GROUP_DONE
                               ? replica_votes_decide_poll(own->votes, own->group->size)
                               : (poll_verdict){.result = POLL_FAILED};
    if (verdict.result == POLL_OFFER && own->stage == ATOMIC_VOTING) {
        enter(all, self, ATOMIC_CONFIRMING);
        return;
    }
    spare_owner_note_verdict(&own->owner, &verdict, all->now);
    world_count(all, POLLS_REPEATED, verdict.result == POLL_AGAIN);
    world_count(all, POLLS_FAILED, verdict.result == POLL_FAILED);
    if (verdict.result == POLL_OFFER) {
        take_staged(all, self);
    } else {
        enter(all, self, verdict.result == POLL_AGAIN ? ATOMIC_FORMING : ATOMIC_SERVING);
    }
}

/* ---- The engine's update ---- */

static void vote_on_end(world *all, engine *self, bool has_failed) {
    atomic_engine *own = &self->atomic;
    own->vote = (replica_vote){.touched = own->machine.touched};
    if (has_failed) {
        consumer_machine_fail(&own->machine, &own_failure);
        replica_vote_set_failure(&own->vote, &own_failure);
    }
    if (own->is_cancelled && own->group->size > 1) {
        simulated_group_leave(own->group, rank_of(self));
    }
    own->is_cancelled = false;
    enter(all, self, ATOMIC_VOTING_ON_END);
}

static void copy_chunk(world *all, engine *self) {
    atomic_engine *own = &self->atomic;
    if (own->is_cancelled || world_has_fault(all, 24) ||
        consumer_machine_check_base(&own->machine, NULL) != WSYNC_OK) {
        vote_on_end(all, self, true);
        return;
    }
    consumer_machine_touch(&own->machine, all->now);
    show_engine(all, self, false);
    for (size_t rank = 0; rank < all->rank_count; rank++) {
        own->model[rank].steps[own->copied] = self->memory[rank].steps[own->copied];
    }
    if (++own->copied == attempt_chunks(all, own->machine.taken.partial)) {
        vote_on_end(all, self, false);
    }
}

static void commit(world *all, engine *self) {
    atomic_engine *own = &self->atomic;
    world_count(all, own->group->size > 1 ? ATOMIC_COMMITS_IN_REPLICAS : ATOMIC_COMMITS_ALONE,
                true);
    world_count(all, ATOMIC_COMMITS_OF_PARTIAL_UPDATES, own->machine.taken.partial);
    world_count(all, ATOMIC_ENGINES_REPAIRED,
                consumer_machine_held_state(&own->machine) == WSYNC_DIRTY);
    consumer_machine_commit_local(&own->machine);
    own->full_is_new = false;
    own->served = own->taken;
}

static void decide_end(world *all, engine *self) {
    atomic_engine *own = &self->atomic;
    group_result result = exchange_votes(all, self, END_VOTES_IGNORED);
    if (result == GROUP_WAITING) {
        return;
    }
    if (result == GROUP_DONE && own->stage == ATOMIC_VOTING_ON_END) {
        enter(all, self, ATOMIC_CONFIRMING_END);
        return;
    }
    end_result verdict =
        replica_votes_decide_end(result == GROUP_DONE ? own->votes : NULL, own->group->size).result;
    if (verdict == END_READY) {
        commit(all, self);
    } else if (verdict == END_DIRTY) {
        consumer_machine_mark_dirty(&own->machine);
        show_engine(all, self, false);
    }
    consumer_machine_fail(&own->machine, &own_failure); /* unless the update is over */
    all->was_declined |= verdict == END_UNCHANGED;
    world_count(all, ATOMIC_UPDATES_DECLINED, verdict == END_UNCHANGED);
    world_count(all, ATOMIC_ENGINES_LEFT_DIRTY, verdict == END_DIRTY);
    show_engine(all, self, true);
    spare_owner_end(&own->owner, all->now);
    enter(all, self, ATOMIC_SERVING);
}

void atomic_engine_step(world *all, engine *self) {
    atomic_engine *own = &self->atomic;
    if (own->stage == ATOMIC_SERVING && all->now - own->since >= own->poll_gap) {
        own->polled_at = all->now;
        enter(all, self, ATOMIC_FORMING);
    }
    if (own->stage == ATOMIC_FORMING) {
        form_group(all, self);
    }
    if (own->stage == ATOMIC_VOTING || own->stage == ATOMIC_CONFIRMING) {
        decide_poll(all, self);
    } else if (own->stage == ATOMIC_APPLYING) {
        copy_chunk(all, self);
    } else if (own->stage >= ATOMIC_VOTING_ON_END) {
        decide_end(all, self);
    }
}

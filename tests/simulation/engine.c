/* The consumer's driver: join every rank, read their slots, and commit with rank 0 last. */
#include "tests/simulation/world.h"

void engine_start(world *self, engine *started) {
    uint64_t id = ++self->last_id;
    for (size_t rank = 0; rank < self->rank_count; rank++) {
        consumer_machine *machine = &started->machines[rank];
        wire *line = &started->wires[rank];
        line->world = self;
        wire_reset(line, (int64_t)world_pick(self, 10) * STEP);
        line->to_engine.count = 0;
        consumer_machine_destroy(machine);
        consumer_machine_init(machine, &started->values, id, rank, 0, wire_outbox_of_engine(line));
        started->memory[rank] = (contents){0};
        started->readings[rank] = (reading){0};
    }
    started->phase = ENGINE_SERVING;
    started->joined = 0;
}

static const wsync_error given_up = {.status = WSYNC_ERR_ABORTED, .message = "it gave up"};

static bool is_offered_by_all_ranks(const engine *self, size_t rank) {
    const consumer_machine *lead = self->machines;
    const offer *pending = &self->machines[rank].pending;
    return pending->update != 0 && lead->phase == CONSUMER_READING &&
           pending->rank0_epoch == lead->taken.epoch && pending->rank0_update == lead->taken.update;
}

/* What the progress thread does. An update that fails on one rank fails on all. */
static void attend(world *all, engine *self) {
    consumer_machine *lead = self->machines;
    for (size_t rank = 0; rank < all->rank_count; rank++) {
        consumer_machine *machine = &self->machines[rank];
        wire *line = &self->wires[rank];
        for (message received; wire_receive(line, &line->to_engine, &received);) {
            consumer_machine_receive(machine, &received, all->now);
        }
        (void)consumer_machine_tick(machine, all->now);
        if (rank == 0) {
            continue;
        }
        bool has_failed = machine->phase == CONSUMER_IDLE && machine->outcome.status != WSYNC_OK;
        if (rank < self->joined && has_failed && all->bug != FOLLOWERS_UNASKED) {
            consumer_machine_fail(lead, &machine->outcome);
        }
        if ((!is_offered_by_all_ranks(self, rank) && consumer_machine_take(machine)) ||
            lead->phase == CONSUMER_IDLE) {
            consumer_machine_fail(machine, &given_up);
        }
    }
}

static void write_chunk(world *all, engine *self, size_t rank, uint64_t chunk, uint64_t step) {
    if (self->machines->state != WSYNC_UPDATING && self->machines->state != WSYNC_DIRTY) {
        world_violate(all, "%s wrote before it had accepted", self->values.name);
    }
    self->memory[rank].steps[chunk] = step;
}

static void take_offer(world *all, engine *self) {
    consumer_machine *lead = self->machines;
    if (world_pick(all, 3) != 0 || !consumer_machine_take(lead)) {
        return;
    }
    self->phase = ENGINE_JOINING;
    self->joined = 0;
    self->has_attached = self->is_torn = false;
    self->began_at = self->waited_since = all->now;
    wsync_error refusal = given_up;
    lead->taken.partial &= all->bug != BASE_UNCHECKED;
    if (consumer_machine_check_base(lead, &refusal) != WSYNC_OK ||
        (!all->is_calm && world_pick(all, 40) == 0)) {
        consumer_machine_fail(lead, &refusal);
    } else if (all->bug == WRITE_BEFORE_ACCEPT) {
        write_chunk(all, self, 0, 0, all->attempt);
    }
}

static void join_next_rank(world *all, engine *self) {
    static const acceptance terms = {
        .kind = TRANSPORT_SHM, .generation = ROUTE_GENERATION, .passed_over = ""};
    const consumer_machine *lead = self->machines;
    consumer_machine *machine = &self->machines[self->joined];
    if (self->has_attached && machine->phase == CONSUMER_IDLE) {
        consumer_machine_fail(self->machines, &machine->outcome);
    } else if (self->has_attached && !machine->answer.awaited) {
        consumer_machine_accept(machine, &terms, all->now);
        self->readings[self->joined++] = (reading){0};
        self->has_attached = false;
        self->waited_since = all->now;
        self->phase = self->joined == all->rank_count ? ENGINE_READING : ENGINE_JOINING;
    } else if (!self->has_attached &&
               (self->joined == 0 || is_offered_by_all_ranks(self, self->joined))) {
        (void)(self->joined > 0 && consumer_machine_take(machine));
        consumer_machine_attach(machine, TRANSPORT_SHM, 0, (span){0}, (span){0}, all->now);
        self->has_attached = true;
    } else if (lead->announced == 0 && !lead->done) {
        self->waited_since = all->now;
    } else if (!self->has_attached && all->now - self->waited_since > TIMEOUT) {
        consumer_machine_fail(self->machines, &given_up);
    }
}

/* A copy that has started ends, whatever has become of the update. */
static void finish_read(world *all, engine *self, size_t rank) {
    reading *copy = &self->readings[rank];
    if (!copy->is_running || all->now < copy->ends_at) {
        return;
    }
    const slot *read = &all->ranks[rank].slots[(copy->started - 1) % all->slots];
    copy->is_running = false;
    self->is_torn |= read->fill != copy->fill;
    write_chunk(all, self, rank, copy->started - 1, read->step);
    if (all->bug != EARLY_ACK) {
        consumer_machine_ack(&self->machines[rank], all->now);
    }
}

static void read_on(world *all, engine *self) {
    bool is_over = true;
    for (size_t rank = 0; rank < all->rank_count; rank++) {
        consumer_machine *machine = &self->machines[rank];
        reading *copy = &self->readings[rank];
        if (!copy->is_running && copy->started < machine->announced) {
            consumer_machine_touch(self->machines, all->now);
            *copy =
                (reading){copy->started + 1, true, all->now + (int64_t)world_pick(all, 5) * STEP,
                          all->ranks[rank].slots[copy->started % all->slots].fill};
            if (all->bug == EARLY_ACK) {
                consumer_machine_ack(machine, all->now);
            }
        }
        is_over &= machine->done && !copy->is_running && copy->started == machine->announced;
    }
    for (size_t rank = 1; is_over && rank < all->rank_count; rank++) {
        consumer_machine_prepare(&self->machines[rank], false, all->now);
    }
    self->phase = is_over ? ENGINE_COMMITTING : ENGINE_READING;
}

static void commit(world *all, engine *self) {
    consumer_machine *lead = self->machines;
    for (size_t rank = 1; rank < all->rank_count && all->bug != FOLLOWERS_UNASKED; rank++) {
        if (self->machines[rank].phase != CONSUMER_IDLE ||
            self->machines[rank].outcome.status != WSYNC_OK) {
            return;
        }
    }
    consumer_machine_prepare(lead, false, all->now);
    if (all->bug == COMMIT_WITHOUT_GRANT) {
        message forged = {
            .type = MESSAGE_COMMIT, .epoch = lead->epoch, .update = lead->taken.update};
        consumer_machine_receive(lead, &forged, all->now);
    }
}

static void conclude(world *all, engine *self) {
    bool has_committed = self->machines->outcome.status == WSYNC_OK;
    if (has_committed && self->is_torn) {
        world_violate(all, "a slot was refilled under %s, which then committed", self->values.name);
    }
    all->counted.commits += has_committed;
    all->counted.failures += !has_committed;
    self->phase = ENGINE_SERVING;
    self->joined = 0;
}

/* What the caller's thread does. */
static void work(world *all, engine *self) {
    bool is_copying = false;
    for (size_t rank = 0; self->phase != ENGINE_SERVING && rank < all->rank_count; rank++) {
        self->machines[rank].worked_at = all->now;
        finish_read(all, self, rank);
        is_copying |= self->readings[rank].is_running;
    }
    if (self->phase == ENGINE_SERVING) {
        take_offer(all, self);
    } else if (self->machines->phase == CONSUMER_IDLE) {
        if (!is_copying) {
            conclude(all, self);
        }
    } else if (all->now - self->began_at > world_longest_update(all)) {
        world_violate(all, "%s hangs", self->values.name);
    } else if (self->phase == ENGINE_JOINING) {
        join_next_rank(all, self);
    } else if (self->phase == ENGINE_READING) {
        read_on(all, self);
    } else {
        commit(all, self);
    }
}

void engine_step(world *self, engine *stepped) {
    if (self->now >= stepped->stopped_until) {
        attend(self, stepped);
    }
    if (self->now >= LARGER(stepped->stopped_until, stepped->stuck_until)) {
        work(self, stepped);
    } else {
        stepped->began_at = self->now;
    }
}

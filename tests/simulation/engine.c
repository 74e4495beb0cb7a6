/* The consumer's driver, as in consumer/input: join every rank, read their slots, and commit with
 * rank 0 last. In an atomic consumer the receive thread does this, into the spare. */
#include "consumer/machine/ranks.h"
#include "tests/simulation/world.h"

void engine_start(world *self, engine *started) {
    uint64_t id = ++self->last_id;
    for (size_t rank = 0; rank < self->rank_count; rank++) {
        consumer_machine *machine = &started->machines[rank];
        wire *line = &started->wires[rank];
        line->world = self;
        wire_reset(line, (int64_t)world_pick(self, 10) * STEP);
        line->to_engine.count = 0;
        line->engine_ticks_at = 0;
        consumer_machine_destroy(machine);
        consumer_machine_init(machine, &started->values, id, rank, 0, wire_outbox_of_engine(line));
        started->memory[rank] = (contents){0};
        started->readings[rank] = (reading){0};
    }
    started->stage = INPUT_POLLING;
    started->newest = 0;
    if (started->values.atomic) {
        atomic_engine_start(self, started);
    }
}

static const wsync_error given_up = {.status = WSYNC_ERR_ABORTED, .message = "it gave up"};

static void review_ranks(const world *all, engine *self) {
    for (size_t rank = 1; rank < all->rank_count && all->bug != FOLLOWERS_UNASKED; rank++) {
        consumer_ranks_review(self->machines, &self->machines[rank]);
    }
}

static void fail(const world *all, engine *self, const wsync_error *cause) {
    consumer_machine_fail(self->machines, cause);
    review_ranks(all, self);
}

/* What the progress thread does. */
static void attend(world *all, engine *self) {
    bool has_ticked = false;
    for (size_t rank = 0; rank < all->rank_count; rank++) {
        wire *line = &self->wires[rank];
        bool is_due = all->now >= line->engine_ticks_at || self->stage != INPUT_POLLING;
        for (const message *received; (received = wire_receive(line, &line->to_engine)) != NULL;) {
            consumer_machine_receive(&self->machines[rank], received, all->now);
            is_due = true;
        }
        if (is_due) {
            line->engine_ticks_at = consumer_machine_tick(&self->machines[rank], all->now);
            has_ticked = true;
        }
    }
    if (has_ticked) {
        review_ranks(all, self);
    }
}

static void write_chunk(world *all, engine *self, size_t rank, uint64_t chunk, uint64_t step) {
    if (self->machines->state != WSYNC_UPDATING && self->machines->state != WSYNC_DIRTY) {
        world_violate(all, "%s wrote before it had accepted", self->values.name);
    }
    if (self->atomic.stage >= ATOMIC_APPLYING) {
        world_violate(all, "the spare of %s was written while it was read", self->values.name);
    }
    self->memory[rank].steps[chunk] = step;
}

static void open_update(world *all, engine *self) {
    self->stage = INPUT_JOINING;
    self->joined = 0;
    self->has_attached = self->is_torn = false;
    self->began_at = self->waited_since = all->now;
    wsync_error refusal = given_up;
    if (consumer_machine_check_base(self->machines, &refusal) != WSYNC_OK ||
        world_has_fault(all, 40)) {
        fail(all, self, &refusal);
    } else if (all->bug == WRITE_BEFORE_ACCEPT) {
        write_chunk(all, self, 0, 0, all->attempt);
    }
}

static void poll_offer(world *all, engine *self) {
    bool is_atomic = self->values.atomic;
    if (self->machines->pending.update == 0 || (!is_atomic && world_pick(all, 3) != 0)) {
        return;
    }
    (void)consumer_machine_take(self->machines);
    if (is_atomic) {
        self->stage = INPUT_AWAITING_SPARE;
    } else {
        open_update(all, self);
    }
}

static void await_spare(world *all, engine *self) {
    if (!atomic_engine_await_spare(all, self)) {
        return;
    }
    if (self->machines->phase != CONSUMER_IDLE) {
        open_update(all, self);
    } else {
        spare_owner_fill(&self->atomic.owner, FILL_UNTOUCHED, all->now);
        self->stage = INPUT_POLLING;
    }
}

static bool is_welcomed_by_all_ranks(const world *all, const engine *self) {
    bool is_welcomed = true;
    for (size_t rank = 1; rank < all->rank_count; rank++) {
        is_welcomed &= self->machines[rank].epoch != 0;
    }
    return is_welcomed;
}

static void join_next_rank(world *all, engine *self) {
    static const acceptance terms = {
        .kind = SIMULATED_TRANSPORT, .generation = ROUTE_GENERATION, .passed_over = ""};
    const consumer_machine *lead = self->machines;
    consumer_machine *machine = &self->machines[self->joined];
    bool is_first = self->joined == 0;
    if (!self->has_attached && (is_first || consumer_ranks_take(lead, machine))) {
        consumer_machine_attach(machine, SIMULATED_TRANSPORT, 0, false, (span){0}, (span){0},
                                all->now);
        self->has_attached = true;
    } else if (self->has_attached && machine->phase == CONSUMER_IDLE) {
        fail(all, self, &machine->outcome);
    } else if (self->has_attached ? machine->answer.awaited : lead->announced == 0 && !lead->done) {
        /* The machines have deadlines of their own for these waits. */
        self->waited_since = all->now;
    } else if (self->has_attached && (!is_first || is_welcomed_by_all_ranks(all, self))) {
        consumer_machine_accept(machine, &terms, all->now);
        self->is_cut_off[self->joined] = false;
        self->readings[self->joined++] = (reading){0};
        self->has_attached = false;
        self->waited_since = all->now;
        self->stage = self->joined == all->rank_count ? INPUT_READING : INPUT_JOINING;
    } else if (all->now - self->waited_since > TIMEOUT) {
        fail(all, self, &given_up);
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

/* Either side may notice, or both at once. */
static void break_transport(world *all, engine *self, size_t rank) {
    static const wsync_error cause = {.status = WSYNC_ERR_TRANSPORT, .message = "a link broke"};
    consumer_machine *machine = &self->machines[rank];
    producer_machine *producer = &all->ranks[rank].machine;
    uint64_t noticed = 1 + world_pick(all, 3);
    self->is_cut_off[rank] = true;
    if (noticed & 1) {
        producer_machine_lose(producer, machine->id, &cause);
    }
    if (noticed & 2) {
        consumer_machine_lose_transport(machine, &cause, all->now);
    }
}

/* Whether the next chunk can be read. A transport that has failed leaves that to the fallback. */
static bool has_arrived(world *all, engine *self, size_t rank) {
    consumer_machine *machine = &self->machines[rank];
    uint64_t next = self->readings[rank].started;
    const producer_machine *producer = &all->ranks[rank].machine;
    const peer *known = producer_machine_member(producer, machine->id);
    bool is_served = known != NULL && producer->offer.update == machine->taken.update;
    if (is_served && !self->is_cut_off[rank] && world_has_fault(all, 40)) {
        break_transport(all, self, rank);
    }
    if (machine->fallback == FALLBACK_DUE) {
        consumer_machine_fall_back(machine, next + (all->bug == FALLBACK_SKIPS_CHUNK), all->now);
    }
    if (!self->is_cut_off[rank] || !is_served) {
        return next < machine->announced;
    }
    if (known->fallback.is_asked && known->fallback.first > next) {
        world_violate(all, "%s is not sent a chunk that it lacks", self->values.name);
    }
    return known->fallback.is_asked && next < machine->announced;
}

static void read_on(world *all, engine *self) {
    bool is_over = true;
    for (size_t rank = 0; rank < all->rank_count; rank++) {
        consumer_machine *machine = &self->machines[rank];
        reading *copy = &self->readings[rank];
        bool was_reading = machine->phase == CONSUMER_READING;
        bool has_chunk = has_arrived(all, self, rank);
        /* As in connection_advance: a lost transport may end the update, and then nothing is read.
         */
        if (was_reading && machine->phase == CONSUMER_IDLE) {
            fail(all, self, &machine->outcome);
            return;
        }
        if (has_chunk && !copy->is_running) {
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
    self->stage = is_over ? INPUT_COMMITTING : INPUT_READING;
}

static void commit(world *all, engine *self) {
    consumer_machine *lead = self->machines;
    for (size_t rank = 1; rank < all->rank_count && all->bug != FOLLOWERS_UNASKED; rank++) {
        if (self->machines[rank].is_following) {
            return;
        }
    }
    consumer_machine_prepare(lead, self->values.atomic, all->now);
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
    if (!has_committed && all->never_has_faults && !self->values.atomic &&
        self->values.world_size == 1 &&
        all->attempts[self->machines->taken.revision].was_withdrawn) {
        world_violate(all, "a withdrawal failed %s, which had taken the offer", self->values.name);
    }
    world_count(all, COMMITS_AFTER_A_FALLBACK,
                has_committed && self->machines->fallback == FALLBACK_ASKED);
    world_count(all, has_committed ? COMMITS : FAILED_UPDATES, true);
    if (self->values.atomic) {
        atomic_engine_end_fill(all, self);
    }
    self->stage = INPUT_POLLING;
}

static void advance_update(world *all, engine *self) {
    bool is_copying = false;
    for (size_t rank = 0; rank < all->rank_count; rank++) {
        consumer_machine_note_work(&self->machines[rank], all->now);
        finish_read(all, self, rank);
        is_copying |= self->readings[rank].is_running;
    }
    if (self->machines->phase == CONSUMER_IDLE) {
        if (!is_copying) {
            conclude(all, self);
        }
    } else if (all->now - self->began_at > world_longest_update(all)) {
        world_violate(all, "%s hangs", self->values.name);
    } else if (self->stage == INPUT_JOINING) {
        join_next_rank(all, self);
    } else if (self->stage == INPUT_READING) {
        read_on(all, self);
    } else {
        commit(all, self);
    }
}

void engine_step(world *self, engine *stepped) {
    bool is_stopped = self->now < stepped->stopped_until;
    if (!is_stopped) {
        attend(self, stepped);
    }
    if (is_stopped || self->now < stepped->stuck_until) {
        stepped->began_at = self->now;
    } else if (stepped->stage == INPUT_POLLING) {
        poll_offer(self, stepped);
    } else if (stepped->stage == INPUT_AWAITING_SPARE) {
        await_spare(self, stepped);
    } else {
        advance_update(self, stepped);
    }
    if (stepped->values.atomic && !is_stopped && self->now >= stepped->atomic.stuck_until) {
        atomic_engine_step(self, stepped);
    }
}

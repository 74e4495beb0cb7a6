/* The producer's driver, for each rank: offer, fill the ring, and wait for the outcomes. */
#include "tests/simulation/world.h"

enum {
    PACKER = TRANSPORT_SHM
};

void trainer_start_rank(world *self, size_t rank) {
    trainer_rank *started = &self->ranks[rank];
    producer_machine_destroy(&started->machine);
    producer_machine_init(&started->machine, &started->values, ++self->last_id,
                          wire_outbox_of_rank(started));
    started->is_sending = false;
    started->attempt = self->attempt;
    self->is_void = true;
    for (size_t i = 0; i < self->engine_count; i++) {
        wire_reset(&self->engines[i].wires[rank], (int64_t)world_pick(self, 10) * STEP);
    }
}

static bool is_stopped(const trainer_rank *self) {
    return self->world->now < self->stopped_until;
}

/* A successor may resume from an earlier step, with other weights under the same versions. */
static void plan_attempt(world *self) {
    const producer_machine *lead = &self->ranks[0].machine;
    const attempt *last = &self->attempts[self->attempt];
    attempt *next = &self->attempts[++self->attempt];
    bool is_first = lead->latest == 0;
    *next = *last;
    if (is_first || self->is_calm || world_pick(self, 4) != 0) {
        next->version = is_first ? (int64_t)world_pick(self, 4) : last->version + 1;
        next->partial = !is_first && !self->is_calm && world_pick(self, 4) == 0;
        for (uint64_t chunk = 0; chunk < attempt_chunks(self, next->partial); chunk++) {
            next->truth.steps[chunk] = self->attempt;
        }
    }
    /* Every partial update has the same tensors. */
    next->last_full = next->partial ? last->last_full : self->attempt;
    next->epoch = lead->epoch;
    next->update = lead->offer.update + 1;
    self->is_void = self->has_consumer_list = false;
    self->counted.attempts++;
}

static void make_offer(world *self, trainer_rank *rank) {
    const attempt *now = &self->attempts[self->attempt];
    message offered = {.version = now->version, .manifest = 1};
    if (rank->index == 0) {
        offered.revision = self->attempt;
        offered.partial = now->partial;
        offered.base = now->partial ? now->last_full : 0;
    } else {
        offered.rank0_epoch = now->epoch;
        offered.rank0_update = now->update;
    }
    rank->attempt = self->attempt;
    rank->is_sending = true;
    rank->began_at = self->now;
    producer_machine_set_packer(&rank->machine, PACKER, TRANSPORT_SHM, ROUTE_GENERATION);
    offer_rules rules = {.consumer_list = rank->consumer_list,
                         .consumer_list_count = rank->consumer_list_count};
    if (producer_machine_offer(&rank->machine, &offered, rules, self->now, NULL) != WSYNC_OK) {
        world_violate(self, "rank %zu could not offer", rank->index);
    }
}

static void share_consumer_list(world *self) {
    const producer_machine *lead = &self->ranks[0].machine;
    for (trainer_rank *rank = self->ranks + 1; rank < self->ranks + self->rank_count; rank++) {
        rank->consumer_list_count = 0;
        for (size_t i = 0; i < lead->peer_count; i++) {
            if (lead->peers[i].phase == PEER_READING && rank->consumer_list_count < MOST_ENGINES) {
                rank->consumer_list[rank->consumer_list_count++] = lead->peers[i].id;
            }
        }
    }
    self->has_consumer_list = true;
}

static void fill_ring(world *self, trainer_rank *rank) {
    producer_machine *machine = &rank->machine;
    const packer_state *packer = &machine->packers[PACKER];
    const attempt *now = &self->attempts[self->attempt];
    uint64_t acked = 0;
    if (!producer_machine_readers(machine, PACKER, &acked) || packer->done) {
        return;
    }
    for (size_t i = 0; self->bug == EARLY_REFILL && i < machine->peer_count; i++) {
        const peer *reader = &machine->peers[i];
        acked = reader->phase == PEER_READING ? LARGER(acked, reader->acked) : acked;
    }
    if (packer->announced == attempt_chunks(self, now->partial)) {
        producer_machine_done(machine, PACKER, (span){0}, (span){0}, self->now);
    } else if (packer->announced - acked < self->slots) {
        rank->slots[packer->announced % self->slots] =
            (slot){++self->last_id, now->truth.steps[packer->announced]};
        producer_machine_announce(machine, PACKER, 1, 0, (span){0}, self->now);
    }
}

static void send_on(world *self, trainer_rank *rank) {
    producer_machine *machine = &rank->machine;
    producer_machine_note_work(machine, self->now);
    if (self->is_void) {
        producer_machine_abort(machine, &(wsync_error){.message = "another rank failed"});
    }
    for (const peer *asker; (asker = producer_machine_asker(machine)) != NULL;) {
        producer_machine_route(machine, asker->id, ROUTE_GENERATION, (span){0}, NULL, self->now);
    }
    if (machine->phase == PRODUCER_SENDING && !self->is_void) {
        if (rank->index == 0 && !self->has_consumer_list) {
            share_consumer_list(self);
        }
        fill_ring(self, rank);
    }
    if (producer_machine_settled(machine)) {
        producer_machine_close_update(machine);
        rank->is_sending = false;
        self->next_publish = self->now + (int64_t)world_pick(self, 10) * STEP;
        /* The trainer goes on, and with cuda-direct its tensors are the slots. */
        for (uint64_t i = 0; i < self->slots; i++) {
            rank->slots[i] = (slot){++self->last_id, 0};
        }
    } else if (self->now - rank->began_at > world_longest_update(self)) {
        world_violate(self, "rank %zu hangs", rank->index);
    }
}

static void step_rank(world *self, trainer_rank *rank) {
    for (size_t i = 0; i < self->engine_count; i++) {
        wire *line = &self->engines[i].wires[rank->index];
        for (message received; wire_receive(line, &line->to_rank, &received);) {
            producer_machine_receive(&rank->machine, line->address, &received, self->now);
        }
    }
    for (size_t i = 0; self->bug == DEADLINES_IGNORED && i < rank->machine.peer_count; i++) {
        rank->machine.peers[i].progress_at = self->now;
    }
    (void)producer_machine_tick(&rank->machine, self->now);
    if (rank->attempt != self->attempt && self->is_void) {
        attempt *skipped = &self->attempts[rank->attempt = self->attempt];
        skipped->epoch = rank->index == 0 ? 0 : skipped->epoch;
    } else if (rank->attempt != self->attempt && (rank->index == 0 || self->has_consumer_list)) {
        make_offer(self, rank);
    }
    if (rank->is_sending) {
        send_on(self, rank);
    }
}

void trainer_step(world *self) {
    bool all_are_idle = true;
    for (trainer_rank *rank = self->ranks; rank < self->ranks + self->rank_count; rank++) {
        if (!is_stopped(rank)) {
            step_rank(self, rank);
        } else {
            /* The others give up on it, as the rank group does. */
            self->is_void |= self->rank_count > 1 && rank->stopped_until - self->now > 2 * TIMEOUT;
            rank->began_at = self->now;
        }
        all_are_idle &= !rank->is_sending && rank->attempt == self->attempt && !is_stopped(rank);
    }
    if (all_are_idle && self->now >= self->next_publish && self->attempt + 1 < MOST_ATTEMPTS) {
        plan_attempt(self);
    }
}

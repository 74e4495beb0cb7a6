/* One rank's part in sending an update, as in send.c, offer.c and chunk_loop.c of producer/send:
 * meet the other ranks, offer, fill the ring, and agree on the outcome, in one or more rounds. */
#include "tests/simulation/world.h"

enum {
    PACKER = SIMULATED_TRANSPORT
};

static const wsync_error rank_failure = {.status = WSYNC_ERR_PEER, .message = "a rank failed"};

/* ---- Collective calls, as in producer/ranks/rank_group.c ---- */

group_result rank_arrive(trainer_rank *self, gather call, bool insists) {
    simulated_group *group = &self->world->rank_group;
    int64_t now = self->world->now;
    if (self->arrived_at == 0) {
        if (group->is_broken) {
            simulated_group_leave(group, self->index);
        }
        self->may_retry = group->members[self->index].has_joined;
        if (!self->may_retry && !insists && group->size > 1) {
            return GROUP_FAILED;
        }
        self->arrived_at = now;
    }
    self->worked_at = now;
    bool is_late = now - self->arrived_at > ACCEPT_TIMEOUT;
    group_result result = simulated_group_form(group, self->index, is_late);
    if (result == GROUP_DONE) {
        result = simulated_group_gather(group, self->index, call, is_late);
    }
    if (result == GROUP_FAILED && insists && self->may_retry &&
        now - self->arrived_at <= TIMEOUT / 2) {
        self->may_retry = false;
        self->arrived_at = now;
        return GROUP_WAITING;
    }
    self->arrived_at = result == GROUP_WAITING ? self->arrived_at : 0;
    return result;
}

static group_result gather_in_update(trainer_rank *self, gather call) {
    world *all = self->world;
    bool gives_up = false;
    for (size_t rank = 0; rank < all->rank_count; rank++) {
        gives_up |= all->now - all->ranks[rank].worked_at > 2 * TIMEOUT;
    }
    return simulated_group_gather(&all->rank_group, self->index, call, gives_up);
}

/* The news takes a while. */
static bool hears_of_failure(trainer_rank *self) {
    return self->world->rank_group.is_broken && world_pick(self->world, 4) == 0;
}

/* ---- The stages of a round. Each gives GROUP_DONE once it has chosen the next. ---- */

static const attempt *attempt_of(const trainer_rank *self) {
    return &self->world->attempts[self->publish.attempt];
}

static void make_offer(trainer_rank *self) {
    /* There is no other transport here for an engine to take once this one has failed. */
    self->machine.failed_count = 0;
    rank_publish *present = &self->publish;
    const attempt *sent = attempt_of(self);
    bool leads = self->index == 0;
    message offered = {.version = sent->version, .revision = present->attempt, .manifest = 1};
    offer_rules rules = {.catches_up = leads && present->catches_up,
                         .may_withhold = !sent->is_snapshot,
                         .may_resume = true};
    if (leads) {
        offered.partial = sent->partial;
        offered.base = sent->partial ? sent->last_full : 0;
    } else {
        offered.rank0_epoch = present->accepted.epoch;
        offered.rank0_update = present->accepted.update;
        rules.consumer_list = present->accepted.ids;
        rules.consumer_list_count = present->accepted.count;
    }
    producer_machine_set_packer(&self->machine, PACKER, SIMULATED_TRANSPORT, ROUTE_GENERATION);
    if (producer_machine_offer(&self->machine, &offered, rules, self->world->now, NULL) !=
        WSYNC_OK) {
        world_violate(self->world, "rank %zu could not offer", self->index);
    }
    present->was_offered = true;
    present->stage = PUBLISH_OFFERING;
}

typedef struct header {
    int64_t version;
    bool partial;
    bool has_failed;
} header;

static group_result exchange_headers(trainer_rank *self) {
    rank_publish *present = &self->publish;
    header own = {attempt_of(self)->version, attempt_of(self)->partial, present->has_failed};
    header headers[MOST_RANKS];
    group_result result = rank_arrive(self, (gather){CALL_OF_HEADERS, &own, sizeof(own), headers},
                                      !attempt_of(self)->is_snapshot);
    if (result != GROUP_DONE) {
        return result;
    }
    for (const header *each = headers; each < headers + self->world->rank_count; each++) {
        present->has_failed |=
            each->has_failed || each->version != own.version || each->partial != own.partial;
    }
    present->stage = PUBLISH_CONFIRMING;
    return GROUP_DONE;
}

/* A rank that came late may have the headers of ranks that have given up. */
static group_result confirm_presence(trainer_rank *self) {
    rank_publish *present = &self->publish;
    char nothing = 0;
    group_result result = gather_in_update(self, (gather){CALL_OF_PRESENCE, &nothing, 0, &nothing});
    if (result != GROUP_DONE) {
        return result;
    }
    if (present->has_failed) {
        present->stage = PUBLISH_OVER;
    } else if (self->index == 0) {
        make_offer(self);
    } else {
        present->stage = PUBLISH_SHARING_LIST;
    }
    return GROUP_DONE;
}

static void withdraw_if_outdated(trainer_rank *self) {
    world *all = self->world;
    producer_machine *machine = &self->machine;
    bool catches_up = self->publish.catches_up;
    if (machine->rules.catches_up &&
        all->now - LARGER(self->publish.began_at, machine->offered_at) > 2 * TIMEOUT) {
        world_violate(all, "a catch-up holds up a newer snapshot");
    }
    if (self->index > 0 || !attempt_of(self)->is_snapshot || machine->is_withdrawing) {
        return;
    }
    if (!rank_snapshots_should_withdraw(self)) {
        /* A catch-up may rightly stand for as long as its consumers are busy. */
        for (size_t rank = 0; catches_up && rank < all->rank_count; rank++) {
            all->ranks[rank].publish.began_at = all->now;
        }
    } else if ((catches_up || all->now > machine->offered_at) && all->bug != NEVER_WITHDRAWN) {
        all->attempts[self->publish.attempt].was_withdrawn = true;
        world_count(all, WITHDRAWALS, true);
        if (all->bug == WITHDRAWAL_ABORTS) {
            producer_machine_abort(machine, &rank_failure);
        }
        producer_machine_withdraw(machine, all->now);
    }
}

static void list_accepted(const producer_machine *machine, accepted_list *list) {
    *list = (accepted_list){.epoch = machine->epoch, .update = machine->offer.update};
    FOR_PEERS(next, machine) {
        if (next->phase == PEER_READING && list->count < MOST_ENGINES) {
            list->ids[list->count++] = next->id;
        }
    }
}

static group_result await_answers(trainer_rank *self) {
    producer_machine *machine = &self->machine;
    if (machine->phase != PRODUCER_OFFERING) {
        if (self->index == 0) {
            list_accepted(machine, &self->publish.accepted);
        }
        self->publish.stage = self->index == 0 ? PUBLISH_SHARING_LIST : PUBLISH_SENDING;
        return GROUP_DONE;
    }
    producer_machine_note_work(machine, self->world->now);
    if (hears_of_failure(self)) {
        return GROUP_FAILED;
    }
    for (const peer *asker; (asker = producer_machine_asker(machine)) != NULL;) {
        producer_machine_route(machine, asker->id, ROUTE_GENERATION, (span){0}, NULL,
                               self->world->now);
    }
    withdraw_if_outdated(self);
    return GROUP_WAITING;
}

static group_result share_list(trainer_rank *self) {
    rank_publish *present = &self->publish;
    accepted_list lists[MOST_RANKS];
    group_result result = gather_in_update(
        self, (gather){CALL_OF_CONSUMER_LIST, &present->accepted, sizeof(*lists), lists});
    if (result == GROUP_DONE && self->index == 0) {
        present->stage = PUBLISH_SENDING;
    } else if (result == GROUP_DONE) {
        present->accepted = lists[0];
        make_offer(self);
    }
    return result;
}

static void fill_ring(world *all, trainer_rank *self) {
    producer_machine *machine = &self->machine;
    const packer_state *packer = &machine->packers[PACKER];
    uint64_t acked = 0;
    if (packer->done || !producer_machine_readers(machine, PACKER, &acked)) {
        return;
    }
    for (size_t i = 0; all->bug == EARLY_REFILL && i < machine->peer_count; i++) {
        const peer *reader = &machine->peers[i];
        acked = reader->phase == PEER_READING ? LARGER(acked, reader->acked) : acked;
    }
    if (packer->announced == attempt_chunks(all, attempt_of(self)->partial)) {
        producer_machine_done(machine, PACKER, (span){0}, (span){0}, all->now);
    } else if (packer->announced - acked < all->slots) {
        self->slots[packer->announced % all->slots] =
            (slot){++all->last_id, self->publish.source->steps[packer->announced]};
        producer_machine_announce(machine, PACKER, 1, 0, (span){0}, all->now);
    }
}

static group_result send_chunks(trainer_rank *self) {
    producer_machine_note_work(&self->machine, self->world->now);
    if (hears_of_failure(self)) {
        return GROUP_FAILED;
    }
    fill_ring(self->world, self);
    if (!producer_machine_settled(&self->machine)) {
        return GROUP_WAITING;
    }
    self->publish.stage = PUBLISH_ADDING_UP;
    return GROUP_DONE;
}

static void count_outcomes(world *all, const producer_machine *machine) {
    FOR_PEERS(member, machine) {
        if (member->phase == PEER_COMMITTED && !member->is_settled) {
            bool catches_up = machine->rules.catches_up;
            world_count(all, member->ranks > 1 ? REPLICA_RANKS_CAUGHT_UP : CONSUMERS_CAUGHT_UP,
                        catches_up);
            world_count(all, COMMITS_OF_WITHDRAWN_OFFERS,
                        !catches_up && all->attempts[machine->offer.revision].was_withdrawn);
        }
    }
}

static group_result add_up(trainer_rank *self) {
    rank_publish *present = &self->publish;
    bool failures[MOST_RANKS];
    group_result result = gather_in_update(
        self, (gather){CALL_OF_OUTCOMES, &present->has_failed, sizeof(bool), failures});
    if (result != GROUP_DONE) {
        return result;
    }
    if (self->index == 0) {
        count_outcomes(self->world, &self->machine);
    }
    present->resumes = producer_machine_end_round(&self->machine);
    world_count(self->world, FURTHER_ROUNDS, present->resumes);
    if (!present->resumes) {
        producer_machine_close_update(&self->machine);
    }
    present->stage = PUBLISH_SHARING_REPORT;
    return GROUP_DONE;
}

static group_result share_report(trainer_rank *self) {
    rank_publish *present = &self->publish;
    bool resumes[MOST_RANKS];
    group_result result =
        gather_in_update(self, (gather){CALL_OF_REPORT, &present->resumes, sizeof(bool), resumes});
    if (result == GROUP_DONE) {
        present->stage = resumes[0] ? PUBLISH_EXCHANGING : PUBLISH_OVER;
        present->began_at = self->world->now;
    }
    return result;
}

/* ---- A publish ---- */

void rank_publish_begin(trainer_rank *self, rank_publish terms) {
    self->publish = terms;
    self->publish.stage = PUBLISH_EXCHANGING;
    self->publish.began_at = self->world->now;
}

void rank_reuse_slots(trainer_rank *self) {
    for (uint64_t i = 0; i < self->world->slots; i++) {
        self->slots[i] = (slot){++self->world->last_id, 0};
    }
}

static void end(trainer_rank *self) {
    if (self->publish.has_failed && self->publish.was_offered) {
        producer_machine_abort(&self->machine, &rank_failure);
        producer_machine_close_update(&self->machine);
    }
    /* The trainer goes on, and with cuda-direct its tensors are the slots. */
    rank_reuse_slots(self);
}

bool rank_publish_step(trainer_rank *self) {
    static group_result (*const stages[])(trainer_rank *) = {
        [PUBLISH_EXCHANGING] = exchange_headers, [PUBLISH_CONFIRMING] = confirm_presence,
        [PUBLISH_OFFERING] = await_answers,      [PUBLISH_SHARING_LIST] = share_list,
        [PUBLISH_SENDING] = send_chunks,         [PUBLISH_ADDING_UP] = add_up,
        [PUBLISH_SHARING_REPORT] = share_report};
    world *all = self->world;
    rank_publish *present = &self->publish;
    self->worked_at = all->now;
    group_result result = GROUP_DONE;
    while (result == GROUP_DONE && present->stage != PUBLISH_OVER) {
        result = stages[present->stage](self);
    }
    if (result == GROUP_WAITING) {
        if (all->now - present->began_at > world_longest_update(all)) {
            world_violate(all, "rank %zu hangs", self->index);
        }
        return false;
    }
    if (result == GROUP_FAILED) {
        simulated_group_leave(&all->rank_group, self->index);
        present->has_failed = true;
        present->stage = PUBLISH_OVER;
    }
    end(self);
    return true;
}

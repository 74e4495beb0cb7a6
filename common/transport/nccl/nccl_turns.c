#include "common/transport/nccl/nccl_turns.h"

#define FOR_CONSUMERS_TURNS(other, self)                                                           \
    for (nccl_turns * (other) = *list_of(self); (other) != NULL; (other) = (other)->next)

static void **list_of(const nccl_turns *self) {
    return &self->worker->resources->shared_by_receivers[TRANSPORT_NCCL];
}

void nccl_turns_join(nccl_turns *self, nccl_worker *worker) {
    self->worker = worker;
    self->next = *list_of(self);
    *list_of(self) = self;
}

void nccl_turns_leave(nccl_turns *self) {
    FOR_CONSUMERS_TURNS(other, self) {
        other->next = other->next == self ? self->next : other->next;
    }
    if (*list_of(self) == self) {
        *list_of(self) = self->next;
    }
}

static bool has_call(const nccl_turns *self) {
    return self->posted < self->proposed;
}

/* A communicator's turns rise, so only its next call can come before another's. */
static bool goes_before(const nccl_turns *a, const nccl_turns *b) {
    uint64_t first = a->turns[a->posted % SETTINGS_MAX_SLOTS];
    uint64_t second = b->turns[b->posted % SETTINGS_MAX_SLOTS];
    return first != second ? first < second : a->producer < b->producer;
}

/* NULL if there is no call, or if the earliest is only proposed. */
static nccl_turns *find_due(const nccl_turns *self) {
    nccl_turns *earliest = NULL;
    FOR_CONSUMERS_TURNS(other, self) {
        if (has_call(other) && (earliest == NULL || goes_before(other, earliest))) {
            earliest = other;
        }
    }
    return earliest != NULL && earliest->posted < earliest->agreed ? earliest : NULL;
}

static void wake_due(const nccl_turns *self) {
    const nccl_turns *due = find_due(self);
    if (due != NULL) {
        nccl_worker_wake(due->worker);
    }
}

void nccl_turns_restart(nccl_turns *self, uint64_t producer, uint64_t index) {
    self->producer = producer;
    self->proposed = self->agreed = self->posted = index;
    wake_due(self);
}

uint64_t nccl_turns_propose(nccl_turns *self) {
    FOR_CONSUMERS_TURNS(other, self) {
        self->highest = LARGER(self->highest, other->highest);
    }
    return self->turns[self->proposed++ % SETTINGS_MAX_SLOTS] = ++self->highest;
}

bool nccl_turns_agree(nccl_turns *self, uint64_t index, uint64_t turn) {
    uint64_t *kept = &self->turns[index % SETTINGS_MAX_SLOTS];
    if (index != self->agreed || index == self->proposed || turn < *kept || turn > NCCL_MAX_TURN) {
        return false;
    }
    *kept = turn;
    self->highest = LARGER(self->highest, turn);
    self->agreed++;
    wake_due(self);
    return true;
}

bool nccl_turns_is_due(const nccl_turns *self) {
    return find_due(self) == self;
}

void nccl_turns_note_posted(nccl_turns *self) {
    self->posted++;
    wake_due(self);
}

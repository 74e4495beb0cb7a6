#include "consumer/atomic/spare_owner.h"

#include "common/base/clock.h"
#include "common/base/memory.h"

#define SHORTEST_HOLD (100 * MILLISECOND)

void spare_owner_init(spare_owner *self, int64_t longest_hold) {
    *self = (spare_owner){.longest_hold = longest_hold};
}

static int64_t hold_end(const spare_owner *self) {
    int64_t hold = LARGER(2 * self->poll_gap, SHORTEST_HOLD);
    for (unsigned i = 0; i < self->lapses && hold < self->longest_hold; i++) {
        hold *= 2;
    }
    return self->held_since + SMALLER(hold, self->longest_hold);
}

int64_t spare_owner_tick(spare_owner *self, int64_t now) {
    if (self->holder != OWNER_NOBODY || !update_id_is_set(self->asked)) {
        return INT64_MAX;
    }
    if (update_id_is_set(self->staged) && update_ids_equal(self->staged, self->missed)) {
        if (now < hold_end(self)) {
            return hold_end(self);
        }
        self->lapses++;
        self->missed = (update_id){0};
    }
    self->holder = OWNER_THREAD;
    return INT64_MAX;
}

void spare_owner_ask(spare_owner *self, update_id offered, int64_t now) {
    self->asked = offered;
    (void)spare_owner_tick(self, now);
}

void spare_owner_fill(spare_owner *self, fill_result result, int64_t now) {
    if (result != FILL_UNTOUCHED) {
        self->staged = result == FILL_COMPLETE ? self->asked : (update_id){0};
        self->held_since = now;
    }
    self->asked = (update_id){0};
    self->holder = OWNER_NOBODY;
}

void spare_owner_vote(spare_owner *self, replica_vote *vote, int64_t now) {
    self->poll_gap = self->polled_at != 0 ? now - self->polled_at : 0;
    self->polled_at = now;
    if (self->holder == OWNER_THREAD) {
        /* It counts as missed from now, since the fill may end before the other ranks have voted.
         */
        vote->filling = self->missed = self->asked;
    } else if (update_id_is_set(self->staged)) {
        self->holder = OWNER_ENGINE;
        vote->staged = self->staged;
    }
}

void spare_owner_note_verdict(spare_owner *self, const poll_verdict *verdict, int64_t now) {
    self->missed = verdict->awaited;
    self->held_since = now;
    if (verdict->result == POLL_OFFER) {
        self->staged = (update_id){0};
        self->lapses = 0;
    } else {
        spare_owner_end(self, now);
    }
}

void spare_owner_end(spare_owner *self, int64_t now) {
    if (self->holder == OWNER_ENGINE) {
        self->holder = OWNER_NOBODY;
    }
    (void)spare_owner_tick(self, now);
}

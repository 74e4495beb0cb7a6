#include "common/collective/link_deadline.h"

/* News comes only with pings, and one or two may be late. */
static int64_t shortest_patience(const group_link *self) {
    return 4 * link_ping_interval(self);
}

void link_make_patient(group_link *self) {
    self->patience = LARGER(2 * self->rendezvous.values.timeout, shortest_patience(self));
    /* link_check_progress ends the waits in its place. */
    self->rendezvous.values.timeout = LONGEST_DURATION;
}

void link_begin_wait(group_link *self, bool awaits_arrival) {
    self->wait_began = clock_now();
    self->awaits_arrival = awaits_arrival;
    link_note_work(self);
}

static wsync_status check_rank(const group_link *self, int32_t rank, int64_t now,
                               wsync_error *error) {
    const link_rank_slot *rank_slot = &self->rank_slots[rank];
    int64_t sign = self->awaits_arrival ? rank_slot->heard_at : rank_slot->worked_at;
    if (now - LARGER(sign, self->wait_began) > self->patience) {
        return error_set(error, WSYNC_ERR_TIMEOUT,
                         "rank %d has made no progress for %g s; it is stopped or stuck", (int)rank,
                         clock_seconds(self->patience));
    }
    int64_t allowed = self->rendezvous.values.accept_timeout;
    if (self->awaits_arrival && now - self->wait_began > allowed &&
        now - LARGER(rank_slot->worked_at, self->wait_began) > shortest_patience(self)) {
        return error_set(error, WSYNC_ERR_TIMEOUT, "rank %d did not come in %g s", (int)rank,
                         clock_seconds(allowed));
    }
    return WSYNC_OK;
}

wsync_status link_check_progress(group_link *self, int64_t now, wsync_error *error) {
    if (self->patience == 0) {
        return WSYNC_OK;
    }
    link_note_work(self);
    int32_t end = self->rank == 0 ? self->ranks : 1;
    for (int32_t rank = self->rank == 0 ? 1 : 0; rank < end; rank++) {
        TRY(check_rank(self, rank, now, error));
    }
    return WSYNC_OK;
}

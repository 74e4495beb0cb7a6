#include "common/collective/link_deadline.h"

/* Only pings show that a rank is at work, and one or two may be late. */
static int64_t least_idle(const link_protocol *protocol) {
    return 4 * protocol->ping_interval;
}

void link_deadline_enable(link_deadline *self, const link_protocol *protocol) {
    self->longest_idle = LARGER(2 * protocol->rendezvous->values.timeout, least_idle(protocol));
}

void link_deadline_begin_wait(link_deadline *self, bool awaits_arrival) {
    self->wait_began = clock_now();
    self->awaits_arrival = awaits_arrival;
}

static wsync_status check_rank(const link_deadline *self, const link_protocol *protocol,
                               int32_t rank, int64_t now, wsync_error *error) {
    const link_member *member = &protocol->members[rank];
    int64_t active_at = self->awaits_arrival ? member->heard_at : member->worked_at;
    if (now - LARGER(active_at, self->wait_began) > self->longest_idle) {
        return error_set(error, WSYNC_ERR_TIMEOUT,
                         "rank %d has made no progress for %g s; it is stopped or stuck", (int)rank,
                         clock_seconds(self->longest_idle));
    }
    int64_t allowed = protocol->rendezvous->values.accept_timeout;
    if (self->awaits_arrival && now - self->wait_began > allowed &&
        now - LARGER(member->worked_at, self->wait_began) > least_idle(protocol)) {
        return error_set(error, WSYNC_ERR_TIMEOUT, "rank %d did not come in %g s", (int)rank,
                         clock_seconds(allowed));
    }
    return WSYNC_OK;
}

wsync_status link_deadline_check(const link_deadline *self, link_protocol *protocol, int64_t now,
                                 wsync_error *error) {
    if (self->longest_idle == 0) {
        return WSYNC_OK;
    }
    link_protocol_note_work(protocol);
    int32_t end = protocol->rank == 0 ? protocol->ranks : 1;
    for (int32_t rank = protocol->rank == 0 ? 1 : 0; rank < end; rank++) {
        TRY(check_rank(self, protocol, rank, now, error));
    }
    return WSYNC_OK;
}

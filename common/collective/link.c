#include "common/collective/link.h"

#include <stdio.h>
#include <stdlib.h>

/* All of these run with the lock held. */

static wsync_status check_own(group_link *self, wsync_error *error) {
    if (self->protocol.failure.status != WSYNC_OK) {
        return error_copy(error, &self->protocol.failure);
    }
    return atomic_load(&self->protocol.cancelled)
               ? error_set(error, WSYNC_ERR_CANCELLED, "cancelled")
               : WSYNC_OK;
}

static wsync_status name_missing_ranks(const group_link *self, wsync_error *error) {
    enum {
        NAMED_RANKS = 8
    };
    double seconds = clock_seconds(self->rendezvous.values.accept_timeout);
    const char *endpoint = self->rendezvous.values.endpoint;
    if (self->rank != 0) {
        return error_set(error, WSYNC_ERR_TIMEOUT,
                         "rank 0 did not gather all %d ranks at endpoint %s in %g s",
                         (int)self->ranks, endpoint, seconds);
    }
    char names[NAMED_RANKS * 8] = "";
    int missing = 0;
    for (int32_t rank = 1; rank < self->ranks; rank++) {
        size_t used = strlen(names);
        if (self->protocol.members[rank].peer == 0 && missing++ < NAMED_RANKS) {
            snprintf(names + used, sizeof names - used, "%s%d", used ? ", " : "", (int)rank);
        }
    }
    return error_set(error, WSYNC_ERR_TIMEOUT, "rank%s %s%s did not come to endpoint %s in %g s",
                     missing > 1 ? "s" : "", names, missing > NAMED_RANKS ? " and more" : "",
                     endpoint, seconds);
}

static wsync_status await_ranks(group_link *self, wsync_error *error) {
    int64_t deadline = clock_now() + self->rendezvous.values.accept_timeout;
    while (!self->protocol.formed) {
        TRY(check_own(self, error));
        if (link_is_gone(self, 0)) {
            return link_protocol_explain(&self->protocol, 0, error);
        }
        TRY(channel_check(self->event_loop.channel, error));
        int64_t left = deadline - clock_now();
        if (left <= 0) {
            return name_missing_ranks(self, error);
        }
        TRY(event_loop_wait(&self->event_loop, left, error));
    }
    return WSYNC_OK;
}

/* A rank whose part of the exchange is missing, preferably one that is gone; -1 if none is
 * missing. */
static int32_t awaited_rank(const group_link *self) {
    if (self->rank != 0) {
        return self->protocol.awaits_all_parts ? 0 : -1;
    }
    int32_t awaited = -1;
    for (int32_t rank = self->ranks - 1; rank > 0; rank--) {
        if (!self->protocol.members[rank].has_part &&
            (awaited < 0 || !link_is_gone(self, awaited))) {
            awaited = rank;
        }
    }
    return awaited;
}

static wsync_status exchange(group_link *self, span own, wsync_error *error) {
    /* Only rank 0 can tell which rank is late, so the others wait longer, to get its error. */
    int64_t timeout = self->rendezvous.values.timeout;
    int64_t deadline = clock_now() + timeout + (self->rank == 0 ? 0 : SMALLER(timeout, SECOND));
    if (self->rank != 0) {
        TRY(link_protocol_send_part(&self->protocol, own, error));
    }
    for (int32_t awaited = awaited_rank(self); awaited >= 0; awaited = awaited_rank(self)) {
        TRY(check_own(self, error));
        int64_t left = deadline - clock_now();
        if (left <= 0 || link_should_give_up_on(self, awaited)) {
            return link_protocol_explain(&self->protocol, awaited, error);
        }
        TRY(link_deadline_check(&self->deadline, &self->protocol, clock_now(), error));
        TRY(event_loop_wait(&self->event_loop, left, error));
    }
    if (self->rank == 0) {
        TRY(link_protocol_send_all_parts(&self->protocol, own, error));
    }
    return link_protocol_read_parts(&self->protocol, self->parts, error);
}

static wsync_status find_failure(group_link *self, bool needs_all, wsync_error *error) {
    TRY(check_own(self, error));
    if (self->protocol.peer_failure.status != WSYNC_OK) {
        return error_copy(error, &self->protocol.peer_failure);
    }
    for (int32_t rank = 0; needs_all && rank < self->ranks; rank++) {
        if (link_is_gone(self, rank)) {
            return link_protocol_explain(&self->protocol, rank, error);
        }
    }
    return WSYNC_OK;
}

/* The rest take the lock themselves. */

static wsync_status open_channel(const group_link *self, channel **opened, wsync_error *error) {
    const settings *values = &self->rendezvous.values;
    wsync_status status = self->rank == 0 ? channel_listen(values, "group", opened, error)
                                          : channel_connect(values, "group", opened, error);
    if (status == WSYNC_ERR_IN_USE) {
        error_add_context(error, "each open group needs an endpoint of its own");
    }
    return status;
}

static wsync_status find_ranks(group_link *self, const settings *given, bool standalone,
                               wsync_error *error) {
    TRY((standalone ? rendezvous_find_standalone : rendezvous_find)(&self->rendezvous, given,
                                                                    error));
    self->rank = self->rendezvous.values.rank;
    self->ranks = self->rendezvous.values.world_size;
    self->parts = calloc((size_t)self->ranks, sizeof *self->parts);
    return self->parts
               ? link_protocol_init(&self->protocol, &self->event_loop, &self->rendezvous, error)
               : error_no_memory(error);
}

wsync_status link_open(group_link *self, const settings *given, group_tuning tuning,
                       wsync_error *error) {
    const settings *values = &self->rendezvous.values;
    channel *opened = tuning.listener;
    wsync_status status = find_ranks(self, given, tuning.standalone, error);
    if (status != WSYNC_OK || self->ranks == 1) {
        channel_close(opened);
    }
    TRY(status);
    if (self->ranks == 1) {
        /* A rank alone has no channel, and uses only the event loop's lock and waiter. */
        self->event_loop = (event_loop){.lock = PTHREAD_MUTEX_INITIALIZER, .caller_wakeup_fd = -1};
        waiter_init(&self->event_loop.waiter, values->observer, values->observer_context);
        return WSYNC_OK;
    }
    if (!opened) {
        TRY(open_channel(self, &opened, error));
    }
    if (tuning.waits_while_working) {
        link_deadline_enable(&self->deadline, &self->protocol);
        /* link_deadline_check now ends the waits, in place of a fixed timeout. */
        self->rendezvous.values.timeout = LONGEST_DURATION;
    }
    TRY(event_loop_start(&self->event_loop, opened, values, link_protocol_hooks(&self->protocol),
                         error));
    event_loop_lock(&self->event_loop);
    status = await_ranks(self, error);
    event_loop_unlock(&self->event_loop);
    link_begin_wait(self, false);
    return status == WSYNC_OK ? WSYNC_OK : link_fail(self, error);
}

void link_begin_wait(group_link *self, bool awaits_arrival) {
    link_deadline_begin_wait(&self->deadline, awaits_arrival);
    link_note_work(self);
}

void link_leave(group_link *self) {
    if (self->event_loop.running) {
        event_loop_lock(&self->event_loop);
        link_protocol_leave(&self->protocol);
        event_loop_unlock(&self->event_loop);
    }
}

void link_linger(group_link *self, int64_t longest) {
    int64_t deadline = clock_now() + longest;
    for (int32_t rank = 0; rank < self->ranks; rank++) {
        /* Only rank 0 tells us that other ranks have gone, so without it there is no use in
         * waiting. */
        while (!link_is_gone(self, rank) && clock_now() < deadline) {
            event_loop_lock(&self->event_loop);
            bool cut_off = self->protocol.members[0].unreachable;
            event_loop_unlock(&self->event_loop);
            if (cut_off) {
                return;
            }
            clock_sleep(MILLISECOND);
        }
    }
}

void link_close(group_link *self) {
    event_loop_destroy(&self->event_loop);
    free(self->parts);
    link_protocol_destroy(&self->protocol);
}

wsync_status link_exchange(group_link *self, span own, wsync_error *error) {
    if (self->ranks == 1) {
        self->parts[0] = own;
        return WSYNC_OK;
    }
    event_loop_lock(&self->event_loop);
    wsync_status status = exchange(self, own, error);
    event_loop_unlock(&self->event_loop);
    return status;
}

wsync_status link_fail(group_link *self, wsync_error *error) {
    event_loop_lock(&self->event_loop);
    link_protocol_fail(&self->protocol, error);
    wsync_status status = error_copy(error, &self->protocol.failure);
    event_loop_unlock(&self->event_loop);
    return status;
}

wsync_status link_check(group_link *self, bool needs_all, wsync_error *error) {
    if (!atomic_load(&self->protocol.needs_check)) {
        return WSYNC_OK;
    }
    event_loop_lock(&self->event_loop);
    wsync_status status = find_failure(self, needs_all, error);
    event_loop_unlock(&self->event_loop);
    return status;
}

wsync_status link_check_wait(group_link *self, int64_t now, wsync_error *error) {
    TRY(waiter_check(&self->event_loop.waiter, now, error));
    if (self->deadline.longest_idle != 0) {
        event_loop_lock(&self->event_loop);
        wsync_status status = link_deadline_check(&self->deadline, &self->protocol, now, error);
        event_loop_unlock(&self->event_loop);
        TRY(status);
    }
    bool stopped = atomic_load(&self->protocol.cancelled) || link_is_gone(self, self->rank);
    return stopped ? link_check(self, false, error) : WSYNC_OK;
}

wsync_status link_explain_wait(group_link *self, int32_t rank, wsync_error *error) {
    event_loop_lock(&self->event_loop);
    wsync_status status = link_protocol_explain(&self->protocol, rank, error);
    event_loop_unlock(&self->event_loop);
    return status;
}

void link_set_monitor(group_link *self, link_monitor monitor, void *context) {
    event_loop_lock(&self->event_loop);
    link_protocol_set_monitor(&self->protocol, monitor, context);
    event_loop_unlock(&self->event_loop);
}

void link_cancel(group_link *self) {
    link_protocol_cancel(&self->protocol);
    event_loop_cancel(&self->event_loop);
}

#include "consumer/input/connection_set.h"

#include <stdlib.h>

#include "common/base/identity.h"
#include "common/control/channel_address.h"

static event_loop *event_loop_of(const connection_set *self) {
    return &self->connections[0]->resources->event_loop;
}

static consumer_machine *lead_of(const connection_set *self) {
    return &self->connections[0]->machine;
}

/* A part may come over any line. */
static void on_message(void *context, channel_peer from, const message *received, int64_t now) {
    connection_set *self = context;
    bool is_carried = received->type == MESSAGE_TRANSPORT;
    for (size_t i = 0; i < self->count; i++) {
        const consumer_machine *machine = &self->connections[i]->machine;
        if (is_carried ? machine->epoch == received->epoch : machine->line == from) {
            connection_receive(self->connections[i], received, now);
            return;
        }
    }
}

static bool is_offered_by_all_ranks(const connection_set *self, const connection *follower) {
    const consumer_machine *lead = lead_of(self);
    const offer *pending = &follower->machine.pending;
    return pending->update != 0 && lead->phase == CONSUMER_READING &&
           pending->lead_epoch == lead->taken.epoch && pending->lead_update == lead->taken.update;
}

static void follow(connection_set *self, connection *follower) {
    consumer_machine *lead = lead_of(self);
    consumer_machine *machine = &follower->machine;
    if (follower->is_in_update && machine->phase == CONSUMER_IDLE) {
        follower->is_in_update = false;
        if (machine->outcome.status != WSYNC_OK) {
            consumer_machine_fail(lead, &machine->outcome);
        }
    }
    /* Its rank waits for an answer, and the caller will give none. */
    bool is_stale = machine->pending.update != 0 && !is_offered_by_all_ranks(self, follower);
    if ((is_stale && consumer_machine_take(machine)) ||
        (follower->is_in_update && lead->phase == CONSUMER_IDLE)) {
        follower->is_in_update = false;
        wsync_error cause = WSYNC_ERROR_INIT;
        error_write(&cause, WSYNC_ERR_ABORTED, "its update from rank 0 is over");
        consumer_machine_fail(machine, &cause);
    }
}

static void review(connection_set *self) {
    for (size_t i = 1; i < self->count; i++) {
        follow(self, self->connections[i]);
    }
    for (size_t i = 0; i < self->count; i++) {
        connection_review(self->connections[i]);
    }
}

static int64_t on_tick(void *context, int64_t now) {
    connection_set *self = context;
    /* A caller that waits for one rank is not stuck in the eyes of the others. */
    bool is_busy = self->is_busy || now < self->held_until;
    int64_t worked_at = is_busy ? now : self->count > 1 ? event_loop_of(self)->caller_seen_at : 0;
    int64_t next = INT64_MAX;
    for (size_t i = 0; i < self->count; i++) {
        consumer_machine *machine = &self->connections[i]->machine;
        machine->worked_at = LARGER(machine->worked_at, worked_at);
        if (machine->phase != CONSUMER_IDLE &&
            now - machine->progress_at > machine->values->timeout / 4) {
            /* The producer's pings may be queued behind a large message, on a slow link. */
            int64_t progress_at =
                channel_line_progress(event_loop_of(self)->channel, machine->line, now);
            machine->progress_at = LARGER(machine->progress_at, progress_at);
        }
        int64_t due = consumer_machine_tick(machine, now);
        next = SMALLER(next, due);
    }
    review(self);
    return next;
}

static void on_tidy(void *context) {
    connection_set *self = context;
    for (size_t i = 0; i < self->count; i++) {
        route_set_tidy(&self->connections[i]->routes);
    }
}

event_loop_hooks connection_set_hooks(connection_set *self) {
    return (event_loop_hooks){
        .receive = on_message, .tick = on_tick, .tidy = on_tidy, .context = self};
}

wsync_status connection_set_init(connection_set *self, resources *own, wsync_error *error) {
    if (!array_reserve((void *)&self->connections, &self->capacity, 1, sizeof(connection *)) ||
        (self->connections[0] =
             connection_create(own, identity_random(), 0, own->values.endpoint)) == NULL) {
        return error_no_memory(error);
    }
    self->count = 1;
    return WSYNC_OK;
}

void connection_set_note_busy(connection_set *self, bool is_busy) {
    event_loop_lock(event_loop_of(self));
    self->is_busy = is_busy;
    event_loop_unlock(event_loop_of(self));
}

void connection_set_say_goodbye(connection_set *self) {
    for (size_t i = 0; i < self->count; i++) {
        route_set_destroy(&self->connections[i]->routes);
    }
    event_loop_lock(event_loop_of(self));
    event_loop_deliver(event_loop_of(self));
    for (size_t i = 0; i < self->count; i++) {
        consumer_machine_say_goodbye(&self->connections[i]->machine);
    }
    event_loop_unlock(event_loop_of(self));
}

void connection_set_destroy(connection_set *self) {
    for (size_t i = 0; i < self->count; i++) {
        connection_destroy(self->connections[i]);
    }
    free((void *)self->connections);
}

static wsync_status leave(connection_set *self, size_t index, wsync_error *error) {
    connection *left = self->connections[index];
    TRY(route_set_take_up(&left->routes, error));
    route_set_destroy(&left->routes);
    event_loop_lock(event_loop_of(self));
    consumer_machine_say_goodbye(&left->machine);
    channel_hang_up(event_loop_of(self)->channel, left->machine.line);
    memmove((void *)&self->connections[index], (const void *)&self->connections[index + 1],
            (--self->count - index) * sizeof(connection *));
    event_loop_unlock(event_loop_of(self));
    connection_destroy(left);
    return WSYNC_OK;
}

static wsync_status join(connection_set *self, size_t index, size_t rank, const char *endpoint,
                         wsync_error *error) {
    resources *own = self->connections[0]->resources;
    connection *joined = connection_create(own, lead_of(self)->id, rank, endpoint);
    if (joined == NULL) {
        return error_no_memory(error);
    }
    char address[SETTINGS_TEXT_BYTES];
    channel_address_look_up(endpoint, address);
    event_loop_lock(&own->event_loop);
    wsync_status status = array_reserve((void *)&self->connections, &self->capacity,
                                        self->count + 1, sizeof(connection *))
                              ? channel_dial(own->event_loop.channel, &own->values, address,
                                             &joined->machine.line, error)
                              : error_no_memory(error);
    if (status == WSYNC_OK) {
        memmove((void *)&self->connections[index + 1], (const void *)&self->connections[index],
                (self->count++ - index) * sizeof(connection *));
        self->connections[index] = joined;
    }
    event_loop_unlock(&own->event_loop);
    if (status != WSYNC_OK) {
        connection_destroy(joined);
    }
    return status;
}

wsync_status connection_set_arrange(connection_set *self, const shard_map *holders,
                                    const source_choice *sourced, wsync_error *error) {
    size_t index = 1;
    for (size_t rank = 1; holders != NULL && rank < holders->rank_count; rank++) {
        char endpoint[SETTINGS_TEXT_BYTES];
        shard_map_endpoint(holders, rank, self->connections[0]->routes.endpoint, endpoint);
        bool is_wanted = sourced->lists[rank].pieces.count > 0;
        bool is_there = index < self->count && self->connections[index]->rank == rank;
        bool is_kept = is_there && is_wanted &&
                       strcmp(self->connections[index]->routes.endpoint, endpoint) == 0;
        TRY(is_there && !is_kept ? leave(self, index, error) : WSYNC_OK);
        TRY(is_wanted && !is_kept ? join(self, index, rank, endpoint, error) : WSYNC_OK);
        index += is_wanted;
    }
    while (self->count > index) {
        TRY(leave(self, self->count - 1, error));
    }
    return WSYNC_OK;
}

static wsync_status blame(const connection *follower, wsync_error *error) {
    return error_set(error, WSYNC_ERR_TIMEOUT, "rank %zu of the producer %s at %s within %g s",
                     follower->rank,
                     follower->machine.epoch == 0 ? "could not be reached" : "offered nothing",
                     follower->routes.endpoint, clock_seconds(follower->resources->values.timeout));
}

/* With the lock held. */
static wsync_status await_welcome(connection_set *self, const connection *follower,
                                  wsync_error *error) {
    int64_t deadline = clock_now() + follower->resources->values.timeout;
    while (follower->machine.epoch == 0) {
        TRY(consumer_machine_check(lead_of(self), error));
        TRY(channel_check_line(event_loop_of(self)->channel, follower->machine.line, error));
        if (clock_now() > deadline) {
            return blame(follower, error);
        }
        TRY(event_loop_wait(event_loop_of(self), MILLISECOND, error));
    }
    return WSYNC_OK;
}

wsync_status connection_set_greet(connection_set *self, wsync_error *error) {
    wsync_status status = WSYNC_OK;
    event_loop_lock(event_loop_of(self));
    for (size_t i = 1; status == WSYNC_OK && i < self->count; i++) {
        status = await_welcome(self, self->connections[i], error);
    }
    event_loop_unlock(event_loop_of(self));
    return status;
}

/* With the lock held. The other ranks offer once rank 0 has gathered its consumers. */
static wsync_status await_offer(connection_set *self, connection *follower, wsync_error *error) {
    const consumer_machine *lead = lead_of(self);
    int64_t timeout = follower->resources->values.timeout;
    int64_t since = clock_now();
    while (!is_offered_by_all_ranks(self, follower)) {
        TRY(consumer_machine_check(lead, error));
        TRY(channel_check_line(event_loop_of(self)->channel, follower->machine.line, error));
        since = lead->announced > 0 || lead->done ? since : clock_now();
        if (clock_now() - since > timeout) {
            return blame(follower, error);
        }
        /* Until it has joined, a hello can go out at any moment. */
        TRY(event_loop_wait(event_loop_of(self),
                            follower->machine.epoch == 0 ? MILLISECOND : WAITER_INTERVAL, error));
    }
    follower->is_in_update = consumer_machine_take(&follower->machine);
    return WSYNC_OK;
}

wsync_status connection_set_take_offer(connection_set *self, connection *follower,
                                       wsync_error *error) {
    event_loop_lock(event_loop_of(self));
    wsync_status status = await_offer(self, follower, error);
    event_loop_unlock(event_loop_of(self));
    return status;
}

/* With the lock held. */
static wsync_status await_grants(connection_set *self, wsync_error *error) {
    for (size_t i = 1; i < self->count; i++) {
        consumer_machine_prepare(&self->connections[i]->machine, false, clock_now());
    }
    for (size_t i = 1; i < self->count; i++) {
        while (self->connections[i]->is_in_update) {
            TRY(event_loop_wait(event_loop_of(self), WAITER_INTERVAL, error));
        }
    }
    return consumer_machine_check(lead_of(self), error);
}

wsync_status connection_set_commit_followers(connection_set *self, wsync_error *error) {
    if (self->count == 1) {
        return WSYNC_OK;
    }
    event_loop_lock(event_loop_of(self));
    wsync_status status = await_grants(self, error);
    event_loop_unlock(event_loop_of(self));
    return status;
}

void connection_set_fail(connection_set *self, const wsync_error *cause) {
    consumer_machine_fail(lead_of(self), cause);
    review(self);
}

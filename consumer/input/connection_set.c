#include "consumer/input/connection_set.h"

#include <stdlib.h>

#include "common/base/identity.h"
#include "common/control/channel_address.h"
#include "consumer/machine/ranks.h"

/* Longer than NCCL gets for an abort. */
#define TIME_TO_FALL_BACK (15 * SECOND)

static event_loop *event_loop_of(const connection_set *self) {
    return &self->connections[0]->resources->event_loop;
}

static consumer_machine *rank0_of(const connection_set *self) {
    return &self->connections[0]->machine;
}

/* A transport's message may come over any connection, so its epoch tells which rank sent it. */
static void on_message(void *context, channel_peer from, const message *received, int64_t now) {
    connection_set *self = context;
    bool is_for_transport = received->type == MESSAGE_TRANSPORT;
    if (self->listener.receive != NULL && from == rank0_of(self)->socket &&
        self->listener.receive(self->listener.context, received)) {
        return;
    }
    for (size_t i = 0; i < self->count; i++) {
        const consumer_machine *machine = &self->connections[i]->machine;
        if (is_for_transport ? machine->epoch == received->epoch : machine->socket == from) {
            connection_receive(self->connections[i], received, now);
            return;
        }
    }
}

static void review(connection_set *self) {
    for (size_t i = 1; i < self->count; i++) {
        consumer_ranks_review(rank0_of(self), &self->connections[i]->machine);
    }
    for (size_t i = 0; i < self->count; i++) {
        connection_review(self->connections[i]);
    }
}

static int64_t on_tick(void *context, int64_t now) {
    connection_set *self = context;
    /* While the caller waits for one rank, the other ranks are told that it is at work. */
    bool is_busy = rank0_of(self)->is_busy || now < rank0_of(self)->held_until;
    int64_t worked_at = is_busy ? now : self->count > 1 ? event_loop_of(self)->caller_seen_at : 0;
    int64_t next = INT64_MAX;
    for (size_t i = 0; i < self->count; i++) {
        consumer_machine *machine = &self->connections[i]->machine;
        consumer_machine_note_work(machine, worked_at);
        if (machine->phase != CONSUMER_IDLE &&
            now - machine->progress_at > machine->values->timeout / 4) {
            /* The producer's pings may be queued behind a large message, on a slow link. */
            consumer_machine_note_traffic(
                machine,
                channel_socket_progress(event_loop_of(self)->channel, machine->socket, now));
        }
        int64_t due = consumer_machine_tick(machine, now);
        next = SMALLER(next, due);
    }
    review(self);
    int64_t due =
        self->listener.tick != NULL ? self->listener.tick(self->listener.context, now) : INT64_MAX;
    return SMALLER(next, due);
}

static void unmap_stale(void *context) {
    connection_set *self = context;
    for (size_t i = 0; i < self->count; i++) {
        route_set_unmap_stale(&self->connections[i]->routes);
    }
}

event_loop_hooks connection_set_hooks(connection_set *self) {
    return (event_loop_hooks){
        .receive = on_message, .tick = on_tick, .unmap_stale = unmap_stale, .context = self};
}

wsync_status connection_set_init(connection_set *self, resources *own, wsync_error *error) {
    if (!array_reserve((void *)&self->connections, &self->capacity, 1, sizeof(connection *)) ||
        (self->connections[0] =
             connection_create(own, identity_random(), 0, 0, own->values.endpoint)) == NULL) {
        return error_no_memory(error);
    }
    self->count = 1;
    return WSYNC_OK;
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
    TRY(route_set_start_using(&left->routes, error));
    route_set_destroy(&left->routes);
    event_loop_lock(event_loop_of(self));
    consumer_machine_say_goodbye(&left->machine);
    channel_remove_socket(event_loop_of(self)->channel, left->machine.socket);
    memmove((void *)&self->connections[index], (const void *)&self->connections[index + 1],
            (--self->count - index) * sizeof(connection *));
    event_loop_unlock(event_loop_of(self));
    connection_destroy(left);
    return WSYNC_OK;
}

static wsync_status join(connection_set *self, size_t index, size_t rank, const char *endpoint,
                         wsync_error *error) {
    resources *own = self->connections[0]->resources;
    char address[SETTINGS_TEXT_BYTES];
    channel_address_look_up(endpoint, address);
    event_loop_lock(&own->event_loop);
    channel_peer socket = 0;
    wsync_status status =
        array_reserve((void *)&self->connections, &self->capacity, self->count + 1,
                      sizeof(connection *))
            ? channel_add_socket(own->event_loop.channel, &own->values, address, &socket, error)
            : error_no_memory(error);
    connection *joined = status == WSYNC_OK
                             ? connection_create(own, rank0_of(self)->id, rank, socket, endpoint)
                             : NULL;
    if (joined != NULL) {
        memmove((void *)&self->connections[index + 1], (const void *)&self->connections[index],
                (self->count++ - index) * sizeof(connection *));
        self->connections[index] = joined;
    } else if (status == WSYNC_OK) {
        channel_remove_socket(own->event_loop.channel, socket);
        status = error_no_memory(error);
    }
    event_loop_unlock(&own->event_loop);
    return status;
}

wsync_status connection_set_arrange(connection_set *self, const shard_map *holders,
                                    const source_choice *sourced, wsync_error *error) {
    size_t index = 1;
    for (size_t rank = 1; holders != NULL && rank < holders->rank_count; rank++) {
        char endpoint[SETTINGS_TEXT_BYTES];
        shard_map_endpoint(holders, rank, self->connections[0]->routes.endpoint, endpoint);
        bool is_wanted = source_choice_payload(sourced, rank)->count > 0;
        bool is_there =
            index < self->count && self->connections[index]->machine.producer_rank == rank;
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

static wsync_status explain_silence(const connection *other, wsync_error *error) {
    return error_set(error, WSYNC_ERR_TIMEOUT, "rank %zu of the producer %s at %s within %g s",
                     other->machine.producer_rank,
                     other->machine.epoch == 0 ? "could not be reached" : "offered nothing",
                     other->routes.endpoint, clock_seconds(other->resources->values.timeout));
}

/* With the lock held. */
static wsync_status await_welcome(connection_set *self, const connection *other,
                                  wsync_error *error) {
    int64_t deadline = clock_now() + other->resources->values.timeout;
    while (other->machine.epoch == 0) {
        TRY(consumer_machine_check(rank0_of(self), error));
        TRY(channel_check_socket(event_loop_of(self)->channel, other->machine.socket, error));
        if (clock_now() > deadline) {
            return explain_silence(other, error);
        }
        TRY(event_loop_wait(event_loop_of(self), MILLISECOND, error));
    }
    return WSYNC_OK;
}

wsync_status connection_set_await_welcomes(connection_set *self, wsync_error *error) {
    wsync_status status = WSYNC_OK;
    event_loop_lock(event_loop_of(self));
    for (size_t i = 1; status == WSYNC_OK && i < self->count; i++) {
        status = await_welcome(self, self->connections[i], error);
    }
    event_loop_unlock(event_loop_of(self));
    return status;
}

/* With the lock held. The other ranks offer once rank 0 has gathered its consumers. */
static wsync_status await_offer(connection_set *self, connection *other, wsync_error *error) {
    const consumer_machine *rank0 = rank0_of(self);
    int64_t timeout = other->resources->values.timeout;
    int64_t since = clock_now();
    while (!consumer_ranks_take(rank0, &other->machine)) {
        TRY(consumer_machine_check(rank0, error));
        TRY(channel_check_socket(event_loop_of(self)->channel, other->machine.socket, error));
        since = rank0->announced > 0 || rank0->done ? since : clock_now();
        if (clock_now() - since > timeout) {
            return explain_silence(other, error);
        }
        /* Until it has joined, a hello can go out at any moment. */
        TRY(event_loop_wait(event_loop_of(self),
                            other->machine.epoch == 0 ? MILLISECOND : WAITER_INTERVAL, error));
    }
    return WSYNC_OK;
}

wsync_status connection_set_take_offer(connection_set *self, connection *other,
                                       wsync_error *error) {
    event_loop_lock(event_loop_of(self));
    wsync_status status = await_offer(self, other, error);
    event_loop_unlock(event_loop_of(self));
    return status;
}

/* With the lock held. The producer waits while the failed transport is ended, but not for ever. */
static wsync_status fall_back(connection_set *self, connection *failed, wsync_error *error) {
    int64_t held_until = rank0_of(self)->held_until;
    consumer_machine_hold(rank0_of(self), LARGER(held_until, clock_now() + TIME_TO_FALL_BACK));
    wsync_status status = connection_fall_back(failed, error);
    consumer_machine_hold(rank0_of(self), held_until);
    return status;
}

/* With the lock held. *since is when a GPU last finished a chunk, or 0 if all are acked. */
static wsync_status advance_all(connection_set *self, int64_t *since, wsync_error *error) {
    int64_t now = clock_now();
    *since = 0;
    for (size_t i = 0; i < self->count; i++) {
        connection *next = self->connections[i];
        TRY(connection_advance(next, now, error));
        if (connection_must_fall_back(next)) {
            TRY(fall_back(self, next, error));
            now = clock_now();
        }
        *since = connection_is_all_acked(next) ? *since : LARGER(*since, next->at.device_moved_at);
    }
    return WSYNC_OK;
}

static bool find_chunk(connection_set *self, size_t *index) {
    if (*index != ANY_SOURCE) {
        return connection_has_chunk(self->connections[*index]);
    }
    for (size_t i = 0; *index == ANY_SOURCE && i < self->count; i++) {
        size_t next = self->turn++ % self->count;
        const connection *tried = self->connections[next];
        *index = !tried->at.is_ended && connection_has_chunk(tried) ? next : ANY_SOURCE;
    }
    return *index != ANY_SOURCE;
}

/* With the lock held: until there is a chunk, or with no `index` until everything is acked. */
static wsync_status ack_until(connection_set *self, size_t *index, wsync_error *error) {
    TRY(event_loop_poll(event_loop_of(self), error));
    for (;;) {
        int64_t since = 0;
        TRY(advance_all(self, &since, error));
        if (index != NULL ? find_chunk(self, index) : since == 0) {
            return WSYNC_OK;
        }
        TRY(event_loop_wait(event_loop_of(self),
                            since == 0 ? WAITER_INTERVAL : event_loop_gpu_wait(since), error));
    }
}

wsync_status connection_set_ack(connection_set *self, bool waits_for_all, wsync_error *error) {
    int64_t since = 0;
    event_loop_lock(event_loop_of(self));
    wsync_status status =
        waits_for_all ? ack_until(self, NULL, error) : advance_all(self, &since, error);
    event_loop_unlock(event_loop_of(self));
    return status;
}

wsync_status connection_set_await_chunk(connection_set *self, size_t *index, uint64_t *size,
                                        blob *entries, wsync_error *error) {
    event_loop_lock(event_loop_of(self));
    wsync_status status = ack_until(self, index, error);
    if (status == WSYNC_OK) {
        consumer_machine_take_entries(&self->connections[*index]->machine, entries);
        *size = connection_chunk_size(self->connections[*index]);
        if (*size > 0) {
            consumer_machine_touch(rank0_of(self), clock_now());
        }
    }
    event_loop_unlock(event_loop_of(self));
    return status;
}

/* With the lock held. */
static wsync_status await_echoes(connection_set *self, wsync_error *error) {
    for (size_t i = 0; i < self->count; i++) {
        consumer_machine_ask_for_echo(&self->connections[i]->machine, clock_now());
    }
    for (size_t i = 0; i < self->count; i++) {
        while (rank0_of(self)->phase != CONSUMER_IDLE &&
               self->connections[i]->machine.awaits_echo) {
            TRY(event_loop_wait(event_loop_of(self), WAITER_INTERVAL, error));
        }
    }
    return consumer_machine_check(rank0_of(self), error);
}

wsync_status connection_set_await_echoes(connection_set *self, wsync_error *error) {
    event_loop_lock(event_loop_of(self));
    wsync_status status = await_echoes(self, error);
    event_loop_unlock(event_loop_of(self));
    return status;
}

/* With the lock held. */
static wsync_status await_grants(connection_set *self, wsync_error *error) {
    for (size_t i = 1; i < self->count; i++) {
        consumer_machine_prepare(&self->connections[i]->machine, false, clock_now());
    }
    for (size_t i = 1; i < self->count; i++) {
        while (self->connections[i]->machine.is_following) {
            TRY(event_loop_wait(event_loop_of(self), WAITER_INTERVAL, error));
        }
    }
    return consumer_machine_check(rank0_of(self), error);
}

wsync_status connection_set_commit_other_ranks(connection_set *self, wsync_error *error) {
    if (self->count == 1) {
        return WSYNC_OK;
    }
    event_loop_lock(event_loop_of(self));
    wsync_status status = await_grants(self, error);
    event_loop_unlock(event_loop_of(self));
    return status;
}

void connection_set_fail(connection_set *self, const wsync_error *cause) {
    consumer_machine_fail(rank0_of(self), cause);
    review(self);
}

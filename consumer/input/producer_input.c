#include "consumer/input/producer_input.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/identity.h"
#include "common/base/progress_log.h"
#include "consumer/input/connection_set.h"
#include "consumer/input/offered_tensors.h"
#include "consumer/input/piece_request.h"

typedef struct producer_input {
    input base;
    connection_set connections; /* source i is connection i */
    size_t source_capacity;
    offered_tensors offered;
    piece_request request;
    uint64_t requested; /* the generation of the wants that `request` was built for */

    /* Of the update that is open. */
    bool is_in_pieces;
    bool is_applied;
    uint64_t received_bytes;
    progress_log progress;
} producer_input;

static event_loop *event_loop_of(const producer_input *self) {
    return &self->base.resources->event_loop;
}

/* ---- Offers ---- */

/* With the lock held. */
static wsync_status await_offer(producer_input *self, int64_t longest, wsync_error *error) {
    event_loop *loop = event_loop_of(self);
    consumer_machine *machine = self->base.machine;
    const settings *values = &self->base.resources->values;
    int64_t deadline = clock_now() + longest;
    event_loop_deliver(loop);
    /* The thread that fills a spare copy always polls, and a drop is not meant to stop it. */
    consumer_machine_set_polling(machine, !values->atomic);
    while (machine->pending.update == 0) {
        if (machine->interruption.status != WSYNC_OK) {
            return error_copy(error, &machine->interruption);
        }
        TRY(channel_check(loop->channel, error));
        if (machine->refusal.status != WSYNC_OK) {
            return error_set(error, WSYNC_ERR_PROTOCOL,
                             "the producer on endpoint %s refuses this consumer: %s",
                             values->endpoint, machine->refusal.message);
        }
        int64_t left = deadline - clock_now();
        if (left <= 0) {
            break;
        }
        TRY(event_loop_wait(loop, left, error));
        loop->hooks.unmap_stale(loop->hooks.context);
    }
    return WSYNC_OK;
}

static wsync_status poll_offer(input *base, int64_t longest, bool *is_taken, wsync_error *error) {
    producer_input *self = (producer_input *)base;
    event_loop_lock(event_loop_of(self));
    wsync_status status = await_offer(self, longest, error);
    consumer_machine_set_polling(base->machine, false);
    *is_taken = status == WSYNC_OK && consumer_machine_take(base->machine);
    if (*is_taken) {
        base->offer = base->machine->taken;
        base->tensors = &self->offered.arriving;
        base->manifest_generation = 0;
        base->is_touched = false;
        status = offered_tensors_copy(&self->offered, base->machine, error);
    }
    event_loop_unlock(event_loop_of(self));
    if (!*is_taken || status != WSYNC_OK) {
        return status;
    }
    if (base->offer.epoch != self->offered.epoch) {
        TRY(connection_set_arrange(&self->connections, NULL, NULL, error));
    }
    status = offered_tensors_decode(&self->offered, &base->offer, &base->tensors, error);
    base->manifest_generation = base->offer.manifest != 0 ? self->offered.generation : 0;
    return status;
}

/* ---- Opening ---- */

/* Where the ring is shared memory, tensors that are left unread cost nothing, but a ring for this
 * consumer's pieces would. So skipping tensors is a reason for pieces only across a network. */
static want_mode choose_mode(const input *self, const input_needs *needs) {
    const offer *taken = &self->offer;
    bool is_remote = taken->host != identity_of_host() ||
                     transport_has_receiver(taken->transport) ||
                     transport_has_receiver(self->resources->values.transport);
    bool gains = needs->wants_shards || (needs->skips_tensors && is_remote);
    return taken->shard_map || (taken->cuts && gains) ? WANT_SHARED_REGIONS : WANT_PAYLOAD;
}

static wsync_status request_pieces(producer_input *self, const want_list *wants,
                                   wsync_error *error) {
    const shard_map *holders = NULL;
    self->requested = 0;
    TRY(offered_tensors_map(&self->offered, &self->base.offer, &holders, error));
    TRY(piece_request_build(&self->request, holders, wants, self->base.resources->gpu, error));
    TRY(connection_set_arrange(&self->connections, holders, &self->request.choice, error));
    self->requested = wants->generation;
    return WSYNC_OK;
}

/* On one host a card is slower than any other way. Across hosts, only a broadcast beats reading,
 * and only for a consumer that wants the same as the others: the whole model, or nearly. */
static bool prefers_reading(const producer_input *self) {
    const offer *taken = &self->base.offer;
    bool wants_all =
        !self->is_in_pieces || self->request.bytes >= self->base.tensors->bytes / 10 * 9;
    return taken->host != identity_of_host() && !(taken->broadcast && wants_all);
}

static input_source with_route(input_source source, const connection *from) {
    source.ring = from->route->ring;
    source.layout = from->routes.changes;
    source.needs_digests = from->route->transport->needs_digests;
    return source;
}

static wsync_status open_payload(producer_input *self, const want_list *wants,
                                 const input_needs *needs, wsync_error *error) {
    connection *from = self->connections.connections[0];
    const manifest *tensors = self->base.tensors;
    route_needs for_route = {.against_mapping = needs->against_mapping,
                             .against_casts = needs->against_casts,
                             .prefers_reading = prefers_reading(self)};
    TRY(connection_choose_route(from, for_route, tensors, error));
    self->base.transport = transport_name(from->routes.chosen);
    self->base.sources[0] = with_route((input_source){.pieces = tensors, .can_lend = true}, from);
    return connection_accept(from, tensors, needs, (acceptance){.bytes = wants->used_bytes}, error);
}

static wsync_status open_rank(producer_input *self, size_t index, const input_needs *needs,
                              wsync_error *error) {
    connection *from = self->connections.connections[index];
    size_t rank = from->machine.producer_rank;
    TRY(rank > 0 ? connection_set_take_offer(&self->connections, from, error) : WSYNC_OK);
    /* The offer that was taken does not change, so it is read without the lock. */
    const offer *taken = &from->machine.taken;
    if (taken->has_gpu && taken->host == identity_of_host() && needs->against_mapping == NULL) {
        TRY(piece_request_list_held(&self->request, rank, error));
    }
    const rank_request *asked = &self->request.ranks[rank];
    const manifest *pieces = source_choice_payload(&self->request.choice, rank);
    route_needs for_route = {
        .against_mapping = needs->against_mapping,
        .against_casts = needs->against_casts,
        .wants = blob_span(&self->request.encoded[rank]),
        .plan = self->requested,
        .producers = self->connections.count,
        .prefers_reading = prefers_reading(self),
        .timed_out = index > 0 ? self->connections.connections[index - 1]->routes.timed_out : 0};
    TRY(connection_choose_route(from, for_route, &asked->held, error));
    self->base.sources[index] = with_route(piece_request_source(&self->request, rank), from);
    acceptance terms = {.bytes = pieces->bytes};
    if (rank == 0) {
        self->base.transport = transport_name(from->routes.chosen);
        terms.sources = blob_span(&self->request.read_ranks);
        TRY(connection_set_await_welcomes(&self->connections, error));
    }
    /* A rank whose tensors are mapped announces all that it holds, as one chunk. */
    return connection_accept(from, from->route->ring != NULL ? pieces : &asked->held, needs, terms,
                             error);
}

static wsync_status open_update(input *base, const want_list *wants, const input_needs *needs,
                                wsync_error *error) {
    producer_input *self = (producer_input *)base;
    self->is_in_pieces = wants->mode != WANT_PAYLOAD;
    self->is_applied = needs->ask_for_delta != NULL;
    self->received_bytes = 0;
    self->progress = progress_log_start("receiving", base->offer.version, WSYNC_LOG_INFO);
    if (self->is_in_pieces && self->requested != wants->generation) {
        input_set_busy(base, true);
        device_trace_begin("weightsync plan");
        wsync_status status = request_pieces(self, wants, error);
        device_trace_end();
        input_set_busy(base, false);
        TRY(status);
    } else if (!self->is_in_pieces) {
        TRY(connection_set_arrange(&self->connections, NULL, NULL, error));
    }
    base->source_count = self->connections.count;
    if (!array_reserve(&base->sources, &self->source_capacity, base->source_count,
                       sizeof(input_source))) {
        return error_no_memory(error);
    }
    event_loop_set_eager(event_loop_of(self), true, base->resources->gpu != WSYNC_CPU);
    copy_pool_set_alone(base->resources->pool, base->offer.has_gpu || base->offer.delta);
    for (size_t i = 0; self->is_in_pieces && i < base->source_count; i++) {
        TRY(open_rank(self, i, needs, error));
    }
    return self->is_in_pieces ? WSYNC_OK : open_payload(self, wants, needs, error);
}

/* ---- Chunks ---- */

static wsync_status next_chunk(input *base, plan_runner *runner, size_t *source, input_chunk *chunk,
                               wsync_error *error) {
    (void)runner;
    producer_input *self = (producer_input *)base;
    uint64_t total = self->is_in_pieces ? self->request.bytes : base->tensors->bytes;
    event_loop_of(self)->waiter.progress =
        (wsync_progress){sizeof(wsync_progress), true, SMALLER(self->received_bytes, total),
                         input_has_manifest(base) ? total : 0};
    progress_log_note(&self->progress, &event_loop_of(self)->waiter.progress, clock_now());
    uint64_t size = 0;
    TRY(connection_set_await_chunk(&self->connections, source, &size, &self->offered.encoded,
                                   error));
    base->is_touched |= size > 0;
    self->received_bytes += size;
    TRY(input_has_manifest(base) ? WSYNC_OK : offered_tensors_add_arrived(&self->offered, error));
    connection *from = self->connections.connections[*source];
    wsync_status status = connection_start_chunk(from, size, chunk, error);
    if (status != WSYNC_OK) {
        /* A receiver frees what has arrived as soon as the update fails, which is then the cause.
         */
        wsync_status cause = WSYNC_OK;
        INPUT_LOCKED(base, cause = consumer_machine_check(base->machine, error));
        return cause != WSYNC_OK ? cause : status;
    }
    input_source *read = &base->sources[*source];
    if (chunk->is_end) {
        /* The machine keeps these until its next offer is taken. */
        read->digests = blob_span(&from->machine.digests);
    } else if (read->ring == NULL) {
        chunk->range.end = read->pieces->payload_bytes;
    }
    return WSYNC_OK;
}

static plan_side locate(const input *base, size_t source, uint32_t piece) {
    const producer_input *self = (const producer_input *)base;
    const connection *from = self->connections.connections[source];
    uint32_t entry =
        self->is_in_pieces ? base->sources[source].list.shared->first.held[piece] : piece;
    return from->route->transport->mapping->locate(from->route->mapping, from->at.payload, entry);
}

static wsync_status release_chunk(input *base, plan_runner *runner, size_t source,
                                  wsync_error *error) {
    return connection_release_chunk(((producer_input *)base)->connections.connections[source],
                                    runner, error);
}

static wsync_status ack(input *base, bool waits_for_all, wsync_error *error) {
    return connection_set_ack(&((producer_input *)base)->connections, waits_for_all, error);
}

/* ---- The end of an update ---- */

static void stop_reading(const producer_input *self) {
    for (size_t i = 0; i < self->connections.count; i++) {
        connection_stop_reading(self->connections.connections[i]);
    }
}

static wsync_status check_not_dropped(input *base, wsync_error *error) {
    return connection_set_await_echoes(&((producer_input *)base)->connections, error);
}

static wsync_status finish(input *base, wsync_error *error) {
    producer_input *self = (producer_input *)base;
    for (size_t i = 0; self->is_applied && i < self->connections.count; i++) {
        connection_note_applied(self->connections.connections[i]);
    }
    base->transport = transport_name(connection_transport(self->connections.connections[0]));
    stop_reading(self);
    return connection_set_commit_other_ranks(&self->connections, error);
}

/* With the lock held. */
static wsync_status await_grant(input *self, bool confirms_later, wsync_error *error) {
    consumer_machine *machine = self->machine;
    TRY(consumer_machine_check(machine, error));
    consumer_machine_prepare(machine, confirms_later, clock_now());
    wsync_status status = WSYNC_OK;
    while (status == WSYNC_OK && machine->phase == CONSUMER_PREPARED) {
        status = event_loop_wait(&self->resources->event_loop, WAITER_INTERVAL, error);
    }
    if (status != WSYNC_OK) {
        /* Before the lock is released, or the grant might still come. */
        consumer_machine_fail(machine, error);
    }
    return machine->outcome.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &machine->outcome);
}

static wsync_status commit(input *self, bool confirms_later, wsync_error *error) {
    wsync_status status = WSYNC_OK;
    INPUT_LOCKED(self, status = await_grant(self, confirms_later, error));
    return status;
}

static void fail(input *base, const wsync_error *cause) {
    connection_set_fail(&((producer_input *)base)->connections, cause);
}

static void end(input *base, const wsync_error *failure) {
    producer_input *self = (producer_input *)base;
    if (failure != NULL) {
        stop_reading(self);
    }
    event_loop_set_eager(event_loop_of(self), false, false);
}

static const input_ops ops = {.poll = poll_offer,
                              .choose_mode = choose_mode,
                              .open = open_update,
                              .next = next_chunk,
                              .locate = locate,
                              .release = release_chunk,
                              .ack = ack,
                              .check_not_dropped = check_not_dropped,
                              .finish = finish,
                              .commit = commit,
                              .fail = fail,
                              .end = end};

/* ---- Its life ---- */

wsync_status producer_input_open(input **made, resources *own, wsync_error *error) {
    producer_input *self = calloc(1, sizeof(*self));
    *made = (input *)self;
    if (self == NULL) {
        return error_no_memory(error);
    }
    self->base =
        (input){.ops = &ops, .resources = own, .transport = "", .tensors = &self->offered.arriving};
    if (own->values.name[0] == '\0') {
        char host[128] = "";
        (void)gethostname(host, sizeof(host) - 1);
        (void)snprintf(own->values.name, sizeof(own->values.name), "%s:%d", host, (int)getpid());
    }
    TRY(connection_set_init(&self->connections, own, error));
    self->base.machine = &self->connections.connections[0]->machine;
    channel *connected = NULL;
    TRY(channel_connect(&own->values, "sync", &connected, error));
    return event_loop_start(&own->event_loop, connected, &own->values,
                            connection_set_hooks(&self->connections), error);
}

void producer_input_close(input *base) {
    producer_input *self = (producer_input *)base;
    if (self == NULL) {
        return;
    }
    if (event_loop_of(self)->running) {
        event_loop_stop(event_loop_of(self));
        connection_set_say_goodbye(&self->connections);
    }
    connection_set_destroy(&self->connections);
    offered_tensors_destroy(&self->offered);
    piece_request_destroy(&self->request);
    free(base->sources);
    free(self);
}

void producer_input_listen(input *base, input_listener listener) {
    ((producer_input *)base)->connections.listener = listener;
}

void producer_input_free_memory(input *base) {
    const connection_set *all = &((producer_input *)base)->connections;
    for (size_t i = 0; i < all->count; i++) {
        connection_free_memory(all->connections[i]);
    }
}

/* Pieces are always copied, so only the route to rank 0 is ever lent. */
void producer_input_lend(input *base, bool is_lent) {
    INPUT_LOCKED(base, route_set_lend(&((producer_input *)base)->connections.connections[0]->routes,
                                      is_lent));
}

uint64_t producer_input_number_arrived(input *base, bool have_all_arrived) {
    return offered_tensors_number_arrived(&((producer_input *)base)->offered, have_all_arrived);
}

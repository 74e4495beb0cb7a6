/* The start of an update: the offer, and the routes that consumers ask for before they accept. */
#include "common/base/identity.h"
#include "producer/ranks/rank_update.h"
#include "producer/send/deltas.h"
#include "producer/send/dispatch.h"
#include "producer/send/lanes.h"
#include "producer/send/sending.h"

/* Long enough for a consumer that waits in a poll to take an offer that is outdated at once. */
#define SHORTEST_OFFER (20 * MILLISECOND)

static bool publishes_registered(const wsync_producer *self) {
    return self->update.listed == self->mappable;
}

static wsync_status check_fit(const wsync_producer *self, transport_kind kind, wsync_error *error) {
    const settings *values = &self->resources.values;
    if (values->transport != TRANSPORT_AUTO && values->transport != kind) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "the producer's transport is %s",
                         transport_name(values->transport));
    }
    if (transport_ops_of(kind)->needs_gpus && values->device == WSYNC_CPU) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "the producer's device is cpu");
    }
    if (transport_ops_of(kind)->needs_gpus && self->resources.gpu == WSYNC_CPU) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "the producer uses no GPU");
    }
    if (kind == TRANSPORT_CUDA_DIRECT && !publishes_registered(self)) {
        return error_set(error, WSYNC_ERR_TRANSPORT, "the producer's tensors are not registered");
    }
    return kind == TRANSPORT_CUDA_DIRECT ? quantizer_check_direct(self->mappable, error) : WSYNC_OK;
}

static wsync_status make_route(wsync_producer *self, lane *served, wsync_error *error) {
    if (served->route.generation != 0) {
        return WSYNC_OK;
    }
    route_request supply = {&self->resources.values, self->resources.gpu, &self->mappable->sent,
                            self->mappable->views,
                            served->wants.size > 0 ? &served->pieces.pieces : NULL};
    served->ticket.size = 0;
    wsync_status status =
        route_serve(&served->route, served->kind, ++self->last_id, &supply, &served->ticket, error);
    if (status != WSYNC_OK) {
        /* There may be memory next time. */
        self->routes += status == WSYNC_ERR_OUT_OF_MEMORY;
        return status;
    }
    return WSYNC_OK;
}

/* What a consumer has asked for, out of reach of the machine. */
typedef struct request {
    uint64_t consumer;
    transport_kind kind;
    blob wants;
    blob peer_info;
} request;

static wsync_status grant(wsync_producer *self, const request *asked, size_t *index,
                          wsync_error *error) {
    TRY(check_fit(self, asked->kind, error));
    TRY(dispatch_admit(self, asked->kind, asked->consumer, blob_span(&asked->peer_info), error));
    TRY(lanes_find(self, asked->kind, blob_span(&asked->wants), index, error));
    return make_route(self, self->lanes[*index], error);
}

/* With the lock held. */
static void serve(wsync_producer *self, peer *asker) {
    request asked = {asker->id, asker->wanted, asker->wants, {0}};
    asker->wants = (blob){0};
    wsync_error refusal = WSYNC_ERROR_INIT;
    wsync_status status = blob_assign(&asked.peer_info, blob_span(&asker->peer_info))
                              ? WSYNC_OK
                              : error_no_memory(&refusal);
    int64_t started_at = clock_now();
    size_t index = 0;
    event_loop_unlock(&self->resources.event_loop);
    device_trace_begin("weightsync serve");
    status = status == WSYNC_OK ? grant(self, &asked, &index, &refusal) : status;
    device_trace_end();
    event_loop_lock(&self->resources.event_loop);
    self->update.planning += clock_now() - started_at;
    const lane *served = self->lanes[status == WSYNC_OK ? index : 0];
    if (status == WSYNC_OK) {
        producer_machine_set_lane(&self->machine, index, served->kind, served->route.generation);
    }
    producer_machine_route(&self->machine, asked.consumer, served->route.generation,
                           blob_span(&served->ticket), status == WSYNC_OK ? NULL : &refusal,
                           clock_now());
    blob_destroy(&asked.wants);
    blob_destroy(&asked.peer_info);
}

static bool is_on_offer(const wsync_producer *self, const lane *known) {
    const sending *update = &self->update;
    if (known->wants.size > 0) {
        return update->replays && known->manifest_id == update->listed->manifest_id;
    }
    return known->kind != TRANSPORT_CUDA_DIRECT || publishes_registered(self);
}

/* With the lock held. */
static wsync_status await_answers(wsync_producer *self, wsync_error *error) {
    producer_machine *machine = &self->machine;
    const offer_policy *way = &self->offer_policy;
    int64_t longest = WAITER_INTERVAL;
    if (way->gives_way != NULL && self->resources.values.rank == 0 && !machine->is_withdrawing &&
        way->gives_way(way->context)) {
        int64_t now = clock_now();
        longest = way->catches_up ? 0 : LARGER(machine->offered_at + SHORTEST_OFFER - now, 0);
        if (longest == 0) {
            producer_machine_withdraw(machine, now);
        }
    }
    return event_loop_wait(&self->resources.event_loop, longest, error);
}

/* With the lock held, which it lets go of meanwhile. */
static wsync_status let_caller_invite(wsync_producer *self, uint64_t listing, wsync_error *error) {
    const wsync_publish_options *options = &self->update.options;
    wsync_error told = {sizeof(told), WSYNC_OK, "before_offer failed"};
    event_loop_unlock(&self->resources.event_loop);
    wsync_status status = options->before_offer(options->context, listing, &told);
    event_loop_lock(&self->resources.event_loop);
    if (status != WSYNC_OK) {
        /* It is the caller's text, so it is made printable. */
        return error_set(error, status, "%.*s", (int)sizeof(told.message), told.message);
    }
    producer_machine_end_inviting(&self->machine, clock_now());
    return WSYNC_OK;
}

/* With the lock held. The true base of tensors that are still being added goes out at their end. */
static uint64_t choose_base(const wsync_producer *self) {
    return self->changes.is_listed || self->update.tensors->count == 0
               ? changes_base(&self->changes)
               : changes_guess_base(&self->changes, manifest_name_span(self->update.tensors, 0));
}

/* With the lock held. */
static wsync_status gather(wsync_producer *self, message *offer, wsync_error *error) {
    producer_machine *machine = &self->machine;
    for (size_t i = 0; i < self->lane_count; i++) {
        const lane *known = self->lanes[i];
        producer_machine_set_lane(machine, i, known->kind,
                                  is_on_offer(self, known) ? known->route.generation : 0);
    }
    /* One that has just said goodbye is not to be reported as dead. */
    event_loop_deliver(&self->resources.event_loop);
    machine->quorum = self->update.options.consumers;
    machine->catches_up = self->offer_policy.catches_up && self->resources.values.rank == 0;
    machine->by_invitation =
        self->update.options.before_offer != NULL && self->resources.values.rank == 0;
    /* Nobody waits for a publish that gives way, and the next one may come first. */
    machine->wait.may_withhold = self->offer_policy.gives_way == NULL;
    machine->wait.may_resume = !self->update.is_adding;
    machine->checks_reads = self->update.read_check.run != NULL;
    offer->base = offer->partial ? choose_base(self) : 0;
    wsync_status status = producer_machine_offer(machine, offer, clock_now(), error);
    if (status != WSYNC_OK) {
        machine->by_invitation = false;
        return status;
    }
    self->update.is_offered = true;
    TRY(machine->by_invitation ? let_caller_invite(self, offer->manifest, error) : WSYNC_OK);
    while (machine->phase == PRODUCER_GATHERING) {
        TRY(sending_note_work(self, clock_now(), error));
        peer *asker = producer_machine_asker(machine);
        if (asker != NULL) {
            serve(self, asker);
        } else {
            TRY(await_answers(self, error));
        }
    }
    for (size_t i = 0; i < self->lane_count; i++) {
        lane *used = self->lanes[i];
        used->has_readers = producer_machine_readers(machine, i, &used->acked);
        bool is_checked = self->resources.values.digest || offer->delta ||
                          transport_ops_of(used->kind)->needs_digests;
        lane_start(used, is_checked && used->kind != TRANSPORT_CUDA_DIRECT);
    }
    TRY(deltas_start(self, error));
    return dispatch_start(self, error);
}

wsync_status sending_claim_gpu_if_forced(resources *own, wsync_error *error) {
    transport_kind forced = own->values.transport;
    if ((forced != TRANSPORT_CUDA_IPC && forced != TRANSPORT_NCCL) ||
        own->values.device == WSYNC_CPU) {
        return WSYNC_OK;
    }
    wsync_status status = resources_claim_current_gpu(own, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "the transport %s needs a GPU", transport_name(forced));
    }
    return status;
}

static void describe_tensors(const wsync_producer *self, message *offer) {
    const sending *update = &self->update;
    if (update->listed == NULL) {
        return;
    }
    offer->cuts = update->replays;
    offer->size = self->resources.values.chunk_size;
    offer->manifest = update->listed->manifest_id;
    if (self->resources.values.rank > 0) {
        offer->partial = false; /* rank 0 alone knows what each consumer holds */
    } else if (update->shard_map.size > 0) {
        offer->shard_map = true;
        offer->manifest = self->rank_update.shard_map_id;
        offer->entries = update->shard_map;
    } else {
        offer->entries = blob_span(&update->listed->encoded);
    }
}

static wsync_status describe_offer(wsync_producer *self, message *offer, wsync_error *error) {
    resources *own = &self->resources;
    sending *update = &self->update;
    TRY(sending_claim_gpu_if_forced(own, error));
    offered_supply supply = {publishes_registered(self), own->gpu,
                             update->replays ? update->listed->manifest_id : 0};
    if (supply.is_registered != self->offered.is_registered || supply.gpu != self->offered.gpu ||
        supply.cut_manifest != self->offered.cut_manifest) {
        self->offered = supply;
        self->routes++;
    }
    *offer = (message){.version = update->options.version,
                       .revision = update->revision,
                       .partial = update->options.partial,
                       .disjoint = update->is_disjoint,
                       .delta = own->values.delta,
                       .routes = self->routes,
                       .host = identity_of_host()};
    describe_tensors(self, offer);
    if (own->values.transport != TRANSPORT_AUTO) {
        offer->transport = span_of_text(transport_name(own->values.transport));
    }
    if (own->gpu != WSYNC_CPU) {
        TRY(device_gpus()->describe(own->gpu, &update->gpu, NULL, 0, error));
        offer->gpu = (span){(const char *)update->gpu.bytes, sizeof(update->gpu.bytes)};
    }
    return WSYNC_OK;
}

static wsync_status offer_in_turn(wsync_producer *self, message *offer, wsync_error *error) {
    bool leads = self->resources.values.rank == 0;
    TRY(leads ? WSYNC_OK : rank_update_share_consumer_list(self, offer, error));
    event_loop_lock(&self->resources.event_loop);
    wsync_status status = gather(self, offer, error);
    event_loop_unlock(&self->resources.event_loop);
    return status == WSYNC_OK && leads ? rank_update_share_consumer_list(self, offer, error)
                                       : status;
}

wsync_status sending_offer(wsync_producer *self, wsync_error *error) {
    sending *update = &self->update;
    lanes_prune(self);
    dispatch_reconsider(self);
    message offer;
    TRY(describe_offer(self, &offer, error));
    int64_t offered_at = clock_now();
    int64_t planned_before = update->planning;
    event_loop_set_eager(&self->resources.event_loop, true, self->resources.gpu != WSYNC_CPU);
    device_trace_begin("weightsync wait");
    wsync_status status = offer_in_turn(self, &offer, error);
    device_trace_end();
    update->advanced_at = clock_now();
    update->waiting += update->advanced_at - offered_at - (update->planning - planned_before);
    self->resources.event_loop.waiter.progress.transferring = true;
    return status;
}

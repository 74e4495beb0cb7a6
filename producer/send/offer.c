#include "producer/send/offer.h"

#include <inttypes.h>

#include "common/base/identity.h"
#include "common/base/log.h"
#include "common/base/progress_log.h"

/* Long enough for a consumer that waits in a poll to take an offer that is outdated at once. */
#define SHORTEST_OFFER (20 * MILLISECOND)

/* The ranks of a replica each want a part of the model, so they do not count. Nor does a broadcast
 * suit a late joiner, whose communicator would replace the others'. */
static bool suits_broadcast(offering *self, const tensor_list *list, const send_terms *terms) {
    const settings *values = &self->own->values;
    if (values->rank != 0 || self->own->gpu == WSYNC_CPU || terms->policy.catches_up) {
        return false;
    }
    uint64_t consumers = 0;
    uint64_t members = 0;
    event_loop_lock(&self->own->event_loop);
    FOR_PEERS(next, self->machine) {
        bool counts = !next->gone && !next->silent && next->ranks <= 1;
        consumers += counts;
        members += counts ? next->id : 0;
    }
    event_loop_unlock(&self->own->event_loop);
    /* The consumers that the update waits for may not have connected yet. */
    uint64_t awaited = terms->options.consumers != 0 ? terms->options.consumers : values->consumers;
    return broadcast_choice_next(&self->broadcast, LARGER(consumers, awaited), members,
                                 list->id != 0 ? list->sent.bytes : UINT64_MAX);
}

static wsync_status describe(offering *self, const tensor_list *list, const send_terms *terms,
                             message *offer, wsync_error *error) {
    const settings *values = &self->own->values;
    const rank_update *ranks = self->ranks;
    /* A reader gives each tensor from its first byte to its last, which pieces do not follow. */
    bool cuts = list->id != 0 && terms->file == NULL;
    TRY(route_table_claim_gpu(self->own, error));
    route_table_prepare(self->routes, list, cuts);
    *offer = (message){.version = terms->options.version,
                       .revision = terms->revision,
                       /* Rank 0 alone knows what each consumer holds. */
                       .partial = terms->options.partial && values->rank == 0,
                       .disjoint = list->is_disjoint,
                       .delta = values->delta,
                       .routes = route_table_changes(self->routes),
                       .host = identity_of_host(),
                       .cuts = cuts,
                       .broadcast = suits_broadcast(self, list, terms),
                       .size = list->id != 0 ? values->chunk_size : 0,
                       .manifest = list->manifest_id};
    if (values->rank == 0 && ranks->encoded_map.size > 0) {
        offer->shard_map = true;
        offer->manifest = ranks->map_id;
        offer->entries = ranks->encoded_map;
    } else if (values->rank == 0 && list->id != 0) {
        offer->entries = blob_span(&list->encoded);
    }
    if (values->transport != TRANSPORT_AUTO) {
        offer->transport = span_of_text(transport_name(values->transport));
    }
    if (self->own->gpu != WSYNC_CPU) {
        TRY(device_gpus()->describe(self->own->gpu, &self->gpu, NULL, 0, error));
        offer->gpu = (span){(const char *)self->gpu.bytes, sizeof(self->gpu.bytes)};
    }
    return WSYNC_OK;
}

static offer_rules rules_of(const offering *self, const tensor_list *list,
                            const send_terms *terms) {
    bool leads = self->own->values.rank == 0;
    return (offer_rules){
        .quorum = terms->options.consumers,
        .catches_up = leads && terms->policy.catches_up,
        .by_invitation = leads && terms->options.before_offer != NULL,
        /* If nobody waits for the publish, a newer one may come before the missing consumers do. */
        .may_withhold = terms->policy.should_withdraw == NULL,
        .may_resume = list->has_data || terms->file != NULL,
        .checks_reads = terms->read_check.run != NULL,
        .consumer_list = (const void *)self->ranks->readers.data,
        .consumer_list_count = self->ranks->readers.size / sizeof(uint64_t)};
}

/* With the lock held, which it lets go of meanwhile. */
static wsync_status let_caller_invite(offering *self, const wsync_publish_options *options,
                                      uint64_t manifest_id, wsync_error *error) {
    wsync_error told = {sizeof(told), WSYNC_OK, "before_offer failed"};
    event_loop_unlock(&self->own->event_loop);
    wsync_status status = options->before_offer(options->context, manifest_id, &told);
    event_loop_lock(&self->own->event_loop);
    if (status != WSYNC_OK) {
        /* It is the caller's text, so it is made printable. */
        return error_set(error, status, "%.*s", (int)sizeof(told.message), told.message);
    }
    producer_machine_end_inviting(self->machine, clock_now());
    return WSYNC_OK;
}

/* With the lock held. */
static wsync_status await_answers(offering *self, const offer_policy *policy, wsync_error *error) {
    int64_t longest = WAITER_INTERVAL;
    if (policy->should_withdraw != NULL && self->own->values.rank == 0 &&
        !self->machine->is_withdrawing && policy->should_withdraw(policy->context)) {
        int64_t now = clock_now();
        longest =
            policy->catches_up ? 0 : LARGER(self->machine->offered_at + SHORTEST_OFFER - now, 0);
        if (longest == 0) {
            producer_machine_withdraw(self->machine, now);
        }
    }
    return event_loop_wait(&self->own->event_loop, longest, error);
}

/* With the lock held. */
static wsync_status offer_to_consumers(offering *self, const message *offer, offer_rules rules,
                                       const send_terms *terms, wsync_error *error) {
    producer_machine *machine = self->machine;
    /* A consumer whose goodbye is still unread would otherwise be reported as dead. */
    event_loop_deliver(&self->own->event_loop);
    TRY(producer_machine_offer(machine, offer, rules, clock_now(), error));
    self->is_made = true;
    TRY(rules.by_invitation ? let_caller_invite(self, &terms->options, offer->manifest, error)
                            : WSYNC_OK);
    /* A long wait is logged once, and by rank 0. Nobody waits for a catch-up. */
    bool logs_wait = self->own->values.rank == 0 && !terms->policy.catches_up;
    for (int64_t began = clock_now(); machine->phase == PRODUCER_OFFERING;) {
        int64_t now = clock_now();
        if (logs_wait && now - began > PROGRESS_LOG_INTERVAL) {
            log_write(WSYNC_LOG_INFO, "version %" PRId64 " is waiting for consumers on endpoint %s",
                      offer->version, channel_endpoint(self->own->event_loop.channel));
            logs_wait = false;
        }
        producer_machine_note_work(machine, now);
        TRY(rank_update_note_work(self->ranks, error));
        const peer *asker = producer_machine_asker(machine);
        if (asker != NULL) {
            route_table_serve(self->routes, asker);
            self->planning += clock_now() - now;
        } else {
            TRY(await_answers(self, &terms->policy, error));
        }
    }
    return WSYNC_OK;
}

/* Rank 0 offers first, and the other ranks only to the consumers that have accepted from it. */
static wsync_status offer_in_turn(offering *self, const tensor_list *list, const send_terms *terms,
                                  message *offer, wsync_error *error) {
    bool leads = self->own->values.rank == 0;
    if (!leads) {
        TRY(rank_update_share_consumer_list(self->ranks, self->machine, error));
        offer->rank0_epoch = self->ranks->rank0_epoch;
        offer->rank0_update = self->ranks->rank0_update;
    }
    event_loop_lock(&self->own->event_loop);
    wsync_status status =
        offer_to_consumers(self, offer, rules_of(self, list, terms), terms, error);
    event_loop_unlock(&self->own->event_loop);
    TRY(status);
    return leads ? rank_update_share_consumer_list(self->ranks, self->machine, error) : WSYNC_OK;
}

wsync_status offering_make(offering *self, const tensor_list *list, const send_terms *terms,
                           uint64_t base, wsync_error *error) {
    message offer;
    TRY(describe(self, list, terms, &offer, error));
    offer.base = offer.partial ? base : 0;
    int64_t offered_at = clock_now();
    int64_t planned_before = self->planning;
    event_loop_set_eager(&self->own->event_loop, true, self->own->gpu != WSYNC_CPU);
    device_trace_begin("weightsync wait");
    wsync_status status = offer_in_turn(self, list, terms, &offer, error);
    device_trace_end();
    self->waiting += clock_now() - offered_at - (self->planning - planned_before);
    return status;
}

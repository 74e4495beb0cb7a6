#include "producer/send/send.h"

#include <stdlib.h>

#include "common/base/identity.h"
#include "common/base/log.h"
#include "producer/ranks/endpoints.h"
#include "producer/send/offer.h"
#include "producer/send/tensor_input.h"

#define LONGEST_CLOSING_WAIT (2 * SECOND)

/* One publish. */
typedef struct publish {
    send_terms terms;
    tensor_list *list;
    bool is_open;
    bool is_adding;  /* the caller gives the tensors one at a time */
    bool is_started; /* this round has been offered */
    bool is_over;    /* this round is, and `failure` and `report` are set */
    bool resumes;    /* unless a further round follows */
    uint64_t wire_bytes;
    int64_t started_at;
    int64_t round_started_at;
    wsync_error failure;
    wsync_report *report;
} publish;

struct send_state {
    resources *own;
    const dtype_rules *rules;
    changes *changes;
    producer_machine machine;
    relayed relayed;
    rank_update ranks;
    route_table routes;
    offering offering;
    chunk_loop loop;
    tensor_input input;

    tensor_list unlisted;      /* the tensors that are added with no list */
    uint64_t checked_manifest; /* the last that was found fit for a full update */
    uint64_t first_update;     /* with the current contents, which catch-ups and rounds repeat */
    publish current;
};

/* ---- Between updates ---- */

static void on_message(void *context, channel_peer from, const message *received, int64_t now) {
    send_state *self = context;
    if (received->type == MESSAGE_TRANSPORT) {
        senders_receive(&self->routes.senders, from, received);
    } else if (received->type == MESSAGE_RELAYED) {
        relayed_receive(&self->relayed, from, received);
    } else if (received->type == MESSAGE_GET_STATUS) {
        relayed_answer_status(&self->relayed, from, now);
    } else if (received->type == MESSAGE_LOCATE) {
        rank_join_receive(&self->ranks.group.join, from);
    } else {
        producer_machine_receive(&self->machine, from, received, now);
    }
}

/* The publishing thread cannot say that it is at work while it waits for the other ranks, or while
 * it is in the caller's `before_offer`, so this says so in its place. */
static int64_t on_tick(void *context, int64_t now) {
    send_state *self = context;
    if (atomic_load(&self->input.awaits_ranks)) {
        producer_machine_note_work(&self->machine, now);
    }
    int64_t next = producer_machine_tick(&self->machine, now);
    relayed_tick(&self->relayed, now);
    senders_review(&self->routes.senders);
    fallback_sender_review(&self->loop.fallback);
    if (self->machine.is_inviting) {
        rank_group_keep_waiting(&self->ranks.group);
    }
    return next;
}

wsync_status send_create(send_state **made, resources *own, const dtype_rules *rules,
                         changes *revisions, wsync_error *error) {
    send_state *self = *made = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    self->own = own;
    self->rules = rules;
    self->changes = revisions;
    self->relayed.machine = &self->machine;
    self->offering = (offering){
        .own = own, .machine = &self->machine, .routes = &self->routes, .ranks = &self->ranks};
    self->loop = (chunk_loop){.own = own,
                              .machine = &self->machine,
                              .routes = &self->routes,
                              .ranks = &self->ranks,
                              .source = &self->input.source,
                              .fallback.routes = &self->routes};
    producer_machine_init(&self->machine, &own->values, identity_random(),
                          event_loop_outbox(&own->event_loop));
    self->machine.totals.updated_at = clock_now();
    route_table_init(&self->routes, own, &self->machine);
    tensor_input_init(&self->input, own, rules, &self->ranks, &self->loop);
    rank_update_init(&self->ranks, own);
    channel *listener = NULL;
    TRY(rank_endpoint_listen(&own->values, &listener, error));
    event_loop_hooks hooks = {.receive = on_message, .tick = on_tick, .context = self};
    return event_loop_start(&own->event_loop, listener, &own->values, hooks, error);
}

void send_shut_down(send_state *self) {
    event_loop *loop = &self->own->event_loop;
    /* The caller may be closing because of a cancel, and is about to free what consumers map. */
    waiter_init(&loop->waiter, NULL, NULL);
    wsync_error error = WSYNC_ERROR_INIT;
    int64_t wait_limit = SMALLER(self->own->values.timeout, LONGEST_CLOSING_WAIT);
    if (route_table_detach(&self->routes, ALL_TRANSPORTS, wait_limit, &error) != WSYNC_OK) {
        log_write(WSYNC_LOG_WARNING, "closing although %s", error.message);
    }
    event_loop_stop(loop);
    event_loop_lock(loop);
    producer_machine_say_goodbye(&self->machine);
    event_loop_unlock(loop);
}

void send_destroy(send_state *self) {
    /* Its watch uses the event loop. */
    route_table_close_mapping(&self->routes);
    senders_close(&self->routes.senders);
    rank_update_destroy(&self->ranks);
    event_loop_destroy(&self->own->event_loop);
    route_table_destroy(&self->routes);
    tensor_input_release(&self->input);
    relayed_destroy(&self->relayed);
    producer_machine_destroy(&self->machine);
    tensor_list_destroy(&self->unlisted);
    blob_destroy(&self->loop.sent);
    free(self);
}

wsync_status send_release(send_state *self, wsync_error *error) {
    unsigned rings = ALL_TRANSPORTS & ~transports_where(transport_maps_tensors);
    TRY(route_table_detach(&self->routes, rings, self->own->values.timeout, error));
    tensor_input_release(&self->input);
    return WSYNC_OK;
}

producer_machine *send_machine(send_state *self) {
    return &self->machine;
}

relayed *send_relayed(send_state *self) {
    return &self->relayed;
}

route_table *send_routes(send_state *self) {
    return &self->routes;
}

rank_group *send_rank_group(send_state *self) {
    return &self->ranks.group;
}

bool send_has_consumer_behind(send_state *self) {
    event_loop_lock(&self->own->event_loop);
    bool found = producer_machine_has_consumer_behind(&self->machine, clock_now());
    event_loop_unlock(&self->own->event_loop);
    return found;
}

bool send_is_open(const send_state *self) {
    return self->current.is_open;
}

bool send_is_adding(const send_state *self) {
    return self->current.is_open && self->current.is_adding;
}

bool send_was_offered(const send_state *self) {
    return self->offering.is_made;
}

/* ---- The steps of a round ---- */

/* Those of all ranks, once the update is listed or its last tensor has been added. */
static const manifest *all_tensors(const send_state *self) {
    return self->ranks.encoded_map.size > 0 ? &self->ranks.map.tensors : &self->current.list->sent;
}

const manifest *send_offered_tensors(const send_state *self) {
    return self->machine.is_inviting && self->machine.offer.manifest != 0 ? all_tensors(self)
                                                                          : NULL;
}

/* Once all the names are known: checks a full update, and gives a partial one its base. */
static wsync_status check_names(send_state *self, wsync_error *error) {
    const publish *current = &self->current;
    uint64_t id =
        self->ranks.encoded_map.size > 0 ? self->ranks.map_id : current->list->manifest_id;
    if (!current->terms.options.partial) {
        if (id == 0 || id != self->checked_manifest) {
            TRY(dtype_rules_check_full(self->rules, all_tensors(self), error));
        }
        self->checked_manifest = id;
        return WSYNC_OK;
    }
    event_loop_lock(&self->own->event_loop);
    wsync_status status = changes_list(self->changes, all_tensors(self), id, error);
    if (current->is_started) {
        producer_machine_set_base(&self->machine, changes_base(self->changes));
    }
    event_loop_unlock(&self->own->event_loop);
    return status;
}

/* The base of a partial update. With no list it is a guess, which the update's end corrects. */
static uint64_t choose_base(send_state *self) {
    const manifest *sent = &self->current.list->sent;
    event_loop_lock(&self->own->event_loop);
    uint64_t base = self->changes->is_listed || sent->count == 0
                        ? changes_base(self->changes)
                        : changes_guess_base(self->changes, manifest_name_span(sent, 0));
    event_loop_unlock(&self->own->event_loop);
    return base;
}

/* Offers the update and starts the packers, unless this round has done so. */
static wsync_status start_round(send_state *self, wsync_error *error) {
    publish *current = &self->current;
    const send_terms *terms = &current->terms;
    if (current->is_started) {
        return WSYNC_OK;
    }
    TRY(offering_make(&self->offering, current->list, terms,
                      terms->options.partial ? choose_base(self) : 0, error));
    current->is_started = true;
    self->first_update = self->first_update != 0 ? self->first_update : self->machine.offer.update;
    TRY(chunk_loop_start(&self->loop, terms->read_check, self->first_update, error));
    /* The offer of a catch-up may have stood for hours, in which the files may have changed. */
    return terms->policy.catches_up && terms->file != NULL
               ? terms->file->confirm(terms->file->context, error)
               : WSYNC_OK;
}

static wsync_status prepare_round(send_state *self, wsync_error *failure) {
    publish *current = &self->current;
    const tensor_list *list = current->list;
    const wsync_publish_options *options = &current->terms.options;
    if (failure->status == WSYNC_OK && list->has_data) {
        failure->status =
            tensor_input_follow_stream(&self->input, list == self->routes.mappable, failure);
    }
    rank_header header = {.version = options->version,
                          .partial = options->partial,
                          .adds = current->is_adding,
                          .is_agreed = current->terms.is_agreed,
                          .held = &list->sent,
                          .manifest_id = list->manifest_id};
    int64_t arrived_at = clock_now();
    TRY(rank_update_exchange(&self->ranks, header, tensor_list_new_id(), failure));
    int64_t waited = clock_now() - arrived_at;
    self->offering.waiting += waited;
    TRY(list->id != 0 ? check_names(self, failure) : WSYNC_OK);
    /* A catch-up sends again what has been compared. */
    bool is_alone = self->own->values.world_size == 1;
    bool compares =
        !is_alone && !current->terms.policy.catches_up && self->ranks.exchange.wants_digests;
    TRY(tensor_input_prepare(&self->input, compares, failure));
    self->offering.planning += clock_now() - current->round_started_at - waited;
    /* A lone producer offers at its first tensor, which shows whether it has a GPU. Several ranks
     * cannot wait for each other there, since the caller's collective calls may come between. */
    return is_alone ? WSYNC_OK : start_round(self, failure);
}

/* With the lock held. */
static void make_report(send_state *self) {
    publish *current = &self->current;
    int64_t duration = clock_now() - current->started_at;
    int64_t waiting = self->offering.waiting;
    int64_t planning = self->offering.planning + self->loop.planning;
    report_facts facts = {
        .totals = {.version = current->terms.options.version,
                   .tensors = all_tensors(self)->count,
                   .bytes = all_tensors(self)->bytes,
                   .wire_bytes = current->wire_bytes,
                   .seconds = clock_seconds(duration),
                   .waiting_seconds = clock_seconds(waiting),
                   .planning_seconds = clock_seconds(planning),
                   .copying_seconds = clock_seconds(duration - waiting - planning)},
        .sent = (const void *)self->loop.sent.data,
        .sent_count = self->loop.sent.size / sizeof(consumer_bytes),
        .endpoint = channel_endpoint(self->own->event_loop.channel)};
    current->report = report_make(&self->machine, &facts, &current->failure);
    relayed_extend_report(&self->relayed, &current->report, &current->failure);
}

/* With the lock held, after any report has been made. */
static void add_to_totals(send_state *self, bool is_own_failure) {
    const publish *current = &self->current;
    bool is_unawaited = current->terms.policy.should_withdraw != NULL;
    update_ending ended = {.report = current->report,
                           .status = current->failure.status,
                           .is_own_failure = is_own_failure,
                           .is_unawaited = is_unawaited,
                           .serves_late = is_unawaited || current->terms.file != NULL};
    totals_add(&self->machine.totals, ended, clock_now());
}

/* If `status` is a failure, its cause is in the publish's `failure`. No copy runs afterwards. */
static void end_round(send_state *self, wsync_status status) {
    publish *current = &self->current;
    wsync_error *failure = &current->failure;
    event_loop *loop = &self->own->event_loop;
    current->is_over = true;
    failure->status = status;
    event_loop_set_eager(loop, false, false);
    size_t earlier = self->loop.sent.size / sizeof(consumer_bytes);
    uint64_t wire_bytes = self->offering.is_made ? chunk_loop_stop(&self->loop, failure) : 0;
    tensor_input_stop(&self->input);
    size_t count = self->loop.sent.size / sizeof(consumer_bytes) - earlier;
    rank_update_add_up(&self->ranks,
                       count > 0 ? (consumer_bytes *)self->loop.sent.data + earlier : NULL, count,
                       &wire_bytes, failure);
    current->wire_bytes += wire_bytes;
    event_loop_lock(loop);
    bool is_own_failure = failure->status != WSYNC_OK;
    current->resumes = !is_own_failure && producer_machine_end_round(&self->machine);
    if (!current->resumes && self->offering.is_made) {
        if (self->own->values.rank == 0) {
            make_report(self);
        }
        producer_machine_close_update(&self->machine);
    }
    if (!current->resumes && self->own->values.rank == 0) {
        add_to_totals(self, is_own_failure);
    }
    event_loop_unlock(loop);
    rank_update_share_report(&self->ranks, &current->resumes, &current->report, failure);
}

/* After each step: ends the round if the step failed, or if nobody is left to send to. One of
 * several ranks goes on with no readers of its own, since the others need it until the end. */
static wsync_status end_if_failed_or_unread(send_state *self, wsync_status status,
                                            wsync_error *error) {
    publish *current = &self->current;
    bool is_needed = self->ranks.expected == RANKS_EXPECT_PROGRESS;
    if (status != WSYNC_OK) {
        end_round(self, status);
    } else if (current->is_started && !is_needed && !chunk_loop_has_readers(&self->loop)) {
        end_round(self, tensor_input_finish(&self->input, &current->failure));
    }
    return current->failure.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &current->failure);
}

/* ---- A publish ---- */

static void reset_progress(send_state *self) {
    self->own->event_loop.waiter.progress = (wsync_progress){.struct_size = sizeof(wsync_progress)};
}

wsync_status send_meet_ranks(send_state *self, wsync_error *error) {
    return rank_exchange_meet(&self->ranks.exchange, error);
}

void send_begin(send_state *self, const send_terms *terms) {
    int64_t now = clock_now();
    self->current = (publish){.terms = *terms,
                              .is_open = true,
                              .started_at = now,
                              .round_started_at = now,
                              .failure = WSYNC_ERROR_INIT};
    self->first_update = terms->policy.catches_up ? self->first_update : 0;
    self->offering.is_made = false;
    self->offering.waiting = self->offering.planning = self->loop.planning = 0;
    self->loop.sent.size = 0;
}

wsync_status send_list(send_state *self, tensor_list *list, const wsync_error *failure,
                       wsync_error *error) {
    publish *current = &self->current;
    tensor_list_clear(&self->unlisted);
    current->list = list != NULL ? list : &self->unlisted;
    current->is_adding = !current->list->has_data && current->terms.file == NULL;
    current->is_started = current->is_over = current->resumes = false;
    if (failure->status != WSYNC_OK) {
        current->failure = *failure;
    }
    reset_progress(self);
    tensor_input_start(&self->input, current->list, current->terms.file,
                       current->list->has_data ? current->terms.options.stream : NULL);
    return end_if_failed_or_unread(self, prepare_round(self, &current->failure), error);
}

static wsync_status pack_views(send_state *self, const wsync_view *view, wsync_stream stream,
                               wsync_error *error) {
    TRY(self->current.is_adding ? tensor_input_take(&self->input, view, stream, error) : WSYNC_OK);
    TRY(start_round(self, error));
    return tensor_input_pack(&self->input, error);
}

wsync_status send_views(send_state *self, const wsync_view *view, wsync_stream stream,
                        wsync_error *error) {
    wsync_error *failure = &self->current.failure;
    if (self->current.is_over) {
        return error_copy(error, failure);
    }
    return end_if_failed_or_unread(self, pack_views(self, view, stream, failure), error);
}

static wsync_status finish_round(send_state *self, wsync_error *error) {
    const publish *current = &self->current;
    if (current->is_adding) {
        TRY(current->list->id != 0 ? tensor_input_check_end(&self->input, error)
                                   : check_names(self, error));
        TRY(start_round(self, error));
    }
    /* No consumer may commit until every rank has added all that it listed. */
    if (self->ranks.expected == RANKS_EXPECT_PROGRESS) {
        TRY(tensor_input_await_ranks(&self->input, error));
    }
    return tensor_input_finish(&self->input, error);
}

void send_finish(send_state *self) {
    if (!self->current.is_over) {
        end_round(self, finish_round(self, &self->current.failure));
    }
}

void send_abort(send_state *self, const char *reason) {
    if (!self->current.is_over) {
        end_round(self, error_set(&self->current.failure, WSYNC_ERR_ABORTED, "%s", reason));
    }
}

wsync_status send_close(send_state *self, wsync_report **report, wsync_error *error) {
    publish *current = &self->current;
    if (report != NULL) {
        *report = current->report;
    } else {
        wsync_report_destroy(current->report);
    }
    if (self->offering.is_made) {
        route_table_end_publish(&self->routes);
    }
    current->is_open = false;
    reset_progress(self);
    return current->failure.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &current->failure);
}

wsync_status send_whole_list(send_state *self, tensor_list *list, const wsync_error *failure,
                             wsync_report **report, wsync_error *error) {
    publish *current = &self->current;
    device_trace_begin("weightsync publish");
    do {
        (void)send_list(self, list, failure, NULL);
        (void)send_views(self, NULL, NULL, NULL);
        send_finish(self);
        current->round_started_at = clock_now();
    } while (current->resumes && current->failure.status == WSYNC_OK);
    /* Another round was due, but the other ranks could not be told. */
    if (current->resumes) {
        end_round(self, current->failure.status);
    }
    device_trace_end();
    return send_close(self, report, error);
}

#include "consumer/atomic/atomic_input.h"

#include <stdlib.h>

#include "common/base/log.h"
#include "consumer/atomic/receive_thread.h"
#include "consumer/atomic/replica_group.h"
#include "consumer/atomic/spare_source.h"

/* A rank hears of the others' spares only by voting again. */
#define BUSY_REVOTE_INTERVAL MILLISECOND

typedef struct atomic_input {
    input base;
    consumer_machine machine; /* with no producer: it only keeps the engine's state */
    receive_thread thread;
    replica_group ranks;
    spare_source source;

    const target *target;
    uint64_t told_generation; /* of the target, when the thread was last told */
    /* The engine's own list, since the thread changes the spare's as soon as an update ends. */
    manifest listed, scratch;
    bool has_voted; /* on how the update ends */
} atomic_input;

static spare *spare_of(atomic_input *self) {
    return &self->thread.writer.spare;
}

/* `is_final` lets a thread start that has been waiting to hear what the engine wants. */
static wsync_status tell_thread(atomic_input *self, bool is_final, wsync_error *error) {
    bool is_new = self->told_generation != self->target->generation;
    TRY(receive_thread_set_target(&self->thread, is_new ? self->target : NULL,
                                  self->base.resources->gpu, error));
    self->told_generation = self->target->generation;
    if (is_final) {
        receive_thread_allow_start(&self->thread);
    }
    return WSYNC_OK;
}

/* Only the engine's thread changes its machine, so that is read without the lock. */
static void show_state(input *base) {
    atomic_input *self = (atomic_input *)base;
    receive_thread_show_engine(&self->thread, self->machine.state, self->machine.version, false);
}

/* ---- Polls ---- */

/* One round. Every rank gets the same verdict, unless the exchange fails. */
static wsync_status vote(atomic_input *self, bool waits, int64_t longest, wsync_error *failure,
                         poll_verdict *verdict, wsync_error *error) {
    replica_group *ranks = &self->ranks;
    resources *own = self->base.resources;
    replica_vote cast =
        receive_thread_vote(&self->thread, failure, &own->event_loop.waiter.progress);
    cast.waits = waits;
    wsync_status status = replica_group_exchange(ranks, &cast, longest, error);
    if (status == WSYNC_OK &&
        replica_votes_decide_poll(ranks->votes, ranks->ranks).result == POLL_OFFER) {
        status = replica_group_confirm(ranks, error);
    }
    *verdict = status == WSYNC_OK ? replica_votes_decide_poll(ranks->votes, ranks->ranks)
                                  : (poll_verdict){.result = POLL_FAILED};
    receive_thread_note_verdict(&self->thread, verdict);
    TRY(failure->status != WSYNC_OK ? error_copy(error, failure) : status);
    return verdict->result == POLL_FAILED
               ? replica_vote_failure(&ranks->votes[verdict->failed_rank], verdict->failed_rank,
                                      own->values.replica, error)
               : WSYNC_OK;
}

/* Votes until there is an offer, a failure, or a rank whose time is up. */
static wsync_status vote_until_decided(atomic_input *self, int64_t longest, bool *is_offered,
                                       wsync_error *error) {
    resources *own = self->base.resources;
    int64_t deadline = clock_now() + longest;
    int64_t for_ranks = LARGER(longest, own->values.timeout);
    TRY(replica_group_form(&self->ranks, for_ranks, error));
    for (wsync_error failure = WSYNC_ERROR_INIT;; for_ranks = own->values.timeout) {
        int64_t left = deadline - clock_now();
        poll_verdict verdict;
        TRY(vote(self, left > 0, for_ranks, &failure, &verdict, error));
        if (verdict.result != POLL_AGAIN) {
            *is_offered = verdict.result == POLL_OFFER;
            return WSYNC_OK;
        }
        int64_t pause = self->ranks.ranks > 1 && update_id_is_set(verdict.awaited)
                            ? BUSY_REVOTE_INTERVAL
                            : WAITER_INTERVAL;
        /* A cancel goes into the next vote, so that the group outlives it. */
        failure.status = event_loop_sleep(&own->event_loop, SMALLER(left, pause), &failure);
    }
}

static wsync_status list_tensors(atomic_input *self, bool only_new, wsync_error *error) {
    if (!only_new && manifests_equal(&self->listed, &spare_of(self)->listed)) {
        return WSYNC_OK;
    }
    manifest_clear(&self->scratch);
    TRY(spare_list(spare_of(self), only_new, &self->scratch, error));
    if (!manifests_equal(&self->listed, &self->scratch)) {
        manifest earlier = self->listed;
        self->listed = self->scratch;
        self->scratch = earlier;
        self->base.manifest_generation++;
    }
    return WSYNC_OK;
}

static wsync_status poll_spare(input *base, int64_t longest, bool *is_taken, wsync_error *error) {
    atomic_input *self = (atomic_input *)base;
    receive_thread_allow_start(&self->thread);
    TRY(vote_until_decided(self, longest, is_taken, error));
    if (!*is_taken) {
        return WSYNC_OK;
    }
    const spare *copy = spare_of(self);
    base->offer = copy->last;
    /* The spare has the whole version even after a partial update, and so mends a dirty engine. */
    base->offer.partial =
        !copy->full_is_new && (self->machine.state == WSYNC_READY || !copy->has_full);
    base->offer.delta = false;
    base->transport = copy->transport;
    base->is_touched = self->has_voted = false;
    INPUT_LOCKED(base, consumer_machine_take_local(&self->machine, base->offer.version,
                                                   base->offer.partial));
    return list_tensors(self, base->offer.partial, error);
}

/* ---- Reading ---- */

/* Destinations of the same region may differ in dtype or device, and then so do their entries. */
static want_mode choose_mode(const input *self, const input_needs *needs) {
    (void)self, (void)needs;
    return WANT_SEPARATE_REGIONS;
}

static wsync_status open_spare(input *base, const want_list *wants, const input_needs *needs,
                               wsync_error *error) {
    atomic_input *self = (atomic_input *)base;
    copy_pool_set_alone(base->resources->pool, true);
    return spare_source_open(&self->source, spare_of(self), base->tensors, wants, needs, error);
}

static wsync_status next_chunk(input *base, plan_runner *runner, size_t *source, input_chunk *chunk,
                               wsync_error *error) {
    *source = 0;
    TRY(spare_source_next(&((atomic_input *)base)->source, runner, chunk, error));
    if (!chunk->is_end) {
        input_touch(base);
    }
    return WSYNC_OK;
}

static plan_side locate(const input *base, size_t source, uint32_t piece) {
    (void)source;
    return spare_source_locate(&((const atomic_input *)base)->source, piece);
}

/* ---- The end of an update ---- */

/* Every rank votes once on each update, with its `failure` if it has one. Makes the consumer dirty
 * if that is the verdict, and fails unless it is to be ready. */
static wsync_status agree(atomic_input *self, const wsync_error *failure, wsync_error *error) {
    const settings *values = &self->base.resources->values;
    replica_group *ranks = &self->ranks;
    replica_vote cast = {.touched = self->machine.touched};
    if (failure != NULL) {
        replica_vote_set_failure(&cast, failure);
    }
    self->has_voted = true;
    wsync_status status = replica_group_exchange(ranks, &cast, values->timeout, error);
    status = status == WSYNC_OK ? replica_group_confirm(ranks, error) : status;
    end_verdict verdict =
        replica_votes_decide_end(status == WSYNC_OK ? ranks->votes : NULL, ranks->ranks);
    if (verdict.result == END_DIRTY) {
        input_mark_dirty(&self->base);
    }
    return status != WSYNC_OK || verdict.result == END_READY
               ? status
               : replica_vote_failure(&ranks->votes[verdict.failed_rank], verdict.failed_rank,
                                      values->replica, error);
}

static wsync_status commit(input *base, bool confirms_later, wsync_error *error) {
    (void)confirms_later;
    atomic_input *self = (atomic_input *)base;
    TRY(agree(self, NULL, error));
    INPUT_LOCKED(base, consumer_machine_commit_local(&self->machine));
    spare_note_commit(spare_of(self));
    return WSYNC_OK;
}

static void fail(input *base, const wsync_error *cause) {
    consumer_machine_fail(base->machine, cause);
}

static void end(input *base, const wsync_error *failure) {
    atomic_input *self = (atomic_input *)base;
    wsync_status status = failure != NULL ? failure->status : WSYNC_OK;
    if (!self->has_voted) {
        if (status == WSYNC_ERR_CANCELLED) {
            replica_group_leave(&self->ranks, failure->message);
        }
        (void)agree(self, failure, NULL);
    }
    receive_thread_show_engine(&self->thread, self->machine.state, self->machine.version, true);
    /* Destinations that did not match would keep every later version from being staged. */
    wsync_error error = WSYNC_ERROR_INIT;
    if (status != WSYNC_ERR_MISMATCH && tell_thread(self, true, &error) != WSYNC_OK) {
        log_write(WSYNC_LOG_WARNING, "the spare copy keeps its layout: %s", error.message);
    }
    receive_thread_give_back(&self->thread);
}

static const input_ops ops = {.poll = poll_spare,
                              .choose_mode = choose_mode,
                              .open = open_spare,
                              .next = next_chunk,
                              .locate = locate,
                              .commit = commit,
                              .fail = fail,
                              .end = end,
                              .show_state = show_state};

/* ---- Its life ---- */

static wsync_status claim_gpu_for_spare(resources *own, wsync_error *error) {
    wsync_status status = own->values.device == WSYNC_CPU
                              ? error_set(error, WSYNC_ERR_SETTINGS, "`device` is cpu")
                              : resources_claim_current_gpu(own, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "spare_device = cuda needs a GPU");
    }
    return status;
}

wsync_status atomic_input_open(input **made, resources *own, const wsync_settings *chosen,
                               const target *wanted, wsync_error *error) {
    atomic_input *self = calloc(1, sizeof(*self));
    *made = (input *)self;
    if (self == NULL) {
        return error_no_memory(error);
    }
    self->base = (input){.ops = &ops,
                         .resources = own,
                         .machine = &self->machine,
                         .transport = "",
                         .tensors = &self->listed,
                         .manifest_generation = 1,
                         .sources = &self->source.source,
                         .source_count = 1};
    self->target = wanted;
    consumer_machine_init(&self->machine, &own->values, 0, 0, 0, (outbox){0});
    TRY(event_loop_start_alone(&own->event_loop, &own->values, error));
    TRY(own->values.spare_device == PLACEMENT_CUDA ? claim_gpu_for_spare(own, error) : WSYNC_OK);
    TRY(replica_group_init(&self->ranks, own, error));
    return receive_thread_start(&self->thread, chosen, own, error);
}

void atomic_input_leave(input *base, const char *reason) {
    replica_group_leave(&((atomic_input *)base)->ranks, reason);
}

void atomic_input_close(input *base) {
    atomic_input *self = (atomic_input *)base;
    if (self != NULL) {
        replica_group_destroy(&self->ranks);
        receive_thread_destroy(&self->thread);
        spare_source_free_memory(&self->source);
        consumer_machine_destroy(&self->machine);
        manifest_destroy(&self->listed);
        manifest_destroy(&self->scratch);
        free(self);
    }
}

wsync_status atomic_input_note_target(input *base, wsync_error *error) {
    atomic_input *self = (atomic_input *)base;
    return tell_thread(self, self->target->binding.list.views != NULL, error);
}

void atomic_input_free_memory(input *base) {
    atomic_input *self = (atomic_input *)base;
    spare_source_free_memory(&self->source);
    receive_thread_free_memory(&self->thread);
}

bool atomic_input_has_joined(input *base) {
    return receive_thread_has_joined(&((atomic_input *)base)->thread);
}

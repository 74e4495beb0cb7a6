/* The thread that sends snapshots, and serves the last one to consumers that lack it.
 *
 * The workers of all ranks take each step together, after a poll. One with a job always comes to
 * the next poll. One without comes only if it `attends`, which all work out from the same
 * states. */
#include <inttypes.h>

#include "common/base/log.h"
#include "producer/reader.h"
#include "producer/report.h"
#include "producer/send/sending.h"
#include "producer/snapshot/background_parts.h"

#define LOOKOUT_INTERVAL (25 * MILLISECOND)

static bool has_job(const background *self) {
    return self->current.delivery != NULL;
}

/* With both locks held. A close waits for a consumer that is busy, but only briefly for one that
 * has not connected. */
static bool may_be_delivered(const background *self) {
    const producer_machine *machine = &self->producer->machine;
    size_t present = 0;
    for (const peer *known = machine->peers; known < machine->peers + machine->peer_count;
         known++) {
        present += peer_is_in_update(known) && !known->silent;
    }
    return present >= self->current.consumers ||
           clock_now() - self->closed_at < machine->values->accept_grace;
}

static bool gives_way(void *context) {
    background *self = context;
    pthread_mutex_lock(&self->lock);
    bool is_awaited =
        has_job(self) && (self->stopping == STOP_FOR_PARTIAL ||
                          (self->stopping == STOP_TO_DELIVER && may_be_delivered(self)));
    bool result = self->newest != self->in_front || self->wants_front ||
                  (self->stopping != STOP_NONE && !is_awaited);
    pthread_mutex_unlock(&self->lock);
    return result;
}

/* ---- Taking a job ---- */

/* With the lock held. */
static void await_turn(background *self) {
    self->holds_front = has_job(self);
    pthread_cond_broadcast(&self->changed);
    if (has_job(self) || self->is_expected) {
        return;
    }
    if (self->attends && self->pending.delivery == NULL && self->stopping == STOP_NONE) {
        condition_wait(&self->changed, &self->lock, LOOKOUT_INTERVAL);
    }
    self->is_resting = !self->attends;
    while (self->is_resting && self->pending.delivery == NULL && !atomic_load(&self->ends)) {
        self->is_servable = false;
        pthread_cond_broadcast(&self->changed);
        pthread_cond_wait(&self->changed, &self->lock);
    }
    self->is_resting = false;
}

static wsync_status claim_gpu(background *self, wsync_error *error) {
    resources *own = &self->producer->resources;
    TRY(resources_claim_gpu(own, self->current.gpu, NULL, error));
    return own->gpu != WSYNC_CPU && self->stream == NULL
               ? device_gpus()->stream_create(own->gpu, &self->stream, error)
               : WSYNC_OK;
}

/* With the lock held, which it lets go of while it copies. */
static void take_job(background *self) {
    job *taken = &self->current;
    *taken = self->pending;
    self->pending.delivery = NULL;
    self->in_front = taken->number;
    self->taken_at = clock_now();
    self->holds_front = true;
    refit_absorb(&self->due, &self->pending_refit);
    wsync_error *failure = &taken->failure;
    bool forwards = self->is_forwarding =
        taken->side == SNAPSHOT_STORE_BACK && failure->status == WSYNC_OK;
    atomic_store(&self->drops_forwarding, false);
    pthread_mutex_unlock(&self->lock);
    if (failure->status == WSYNC_OK) {
        failure->status = claim_gpu(self, failure);
    }
    if (failure->status == WSYNC_OK && forwards) {
        failure->status = snapshot_store_copy_to_front(
            &self->copies.snapshot_store, self->stream, &self->drops_forwarding,
            &self->producer->resources.event_loop.waiter, failure);
    }
    pthread_mutex_lock(&self->lock);
    if (forwards && atomic_load(&self->drops_forwarding)) {
        job_supersede(taken);
        self->holds_front = false;
    }
    self->is_forwarding = false;
    pthread_cond_broadcast(&self->changed);
}

/* ---- Sending ---- */

static wsync_status apply_refit(background *self, wsync_error *error) {
    wsync_producer *producer = self->producer;
    if (self->due.listed.id == 0) {
        return WSYNC_OK;
    }
    TRY(producer_detach(producer, 1U << TRANSPORT_CUDA_DIRECT, producer->resources.values.timeout,
                        error));
    source_destroy(&producer->snapshot);
    producer->snapshot = self->due.listed;
    self->due.listed = (source){0};
    snapshot_store_free(&self->due.retired);
    return WSYNC_OK;
}

/* `outcome` may already be a failure, which the other ranks then learn. */
static void send_front(background *self, wsync_error *outcome, wsync_report **report) {
    wsync_producer *producer = self->producer;
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    options.version = self->sent.key.version;
    options.stream = self->stream;
    options.consumers = self->current.consumers;
    producer->offer_policy = (offer_policy){!has_job(self), gives_way, self};
    sending_start(producer, &options, self->sent.revision);
    producer->update.is_disjoint = self->sent.is_disjoint;
    producer->update.failure = *outcome;
    outcome->status =
        producer_publish_source(producer, &producer->snapshot, outcome->status, report, outcome);
    producer->offer_policy = (offer_policy){0};
    self->attends = self->is_expected = true;
}

/* No newer version follows a release or a close. */
static void settle(background *self, wsync_error *outcome, wsync_report *report) {
    pthread_mutex_lock(&self->lock);
    bool is_last = self->newest == self->in_front;
    stop_reason reason = self->stopping;
    pthread_mutex_unlock(&self->lock);
    if (outcome->status == WSYNC_ERR_CANCELLED ||
        (outcome->status == WSYNC_ERR_SUPERSEDED && is_last && reason >= STOP_FOR_RELEASE)) {
        error_write(outcome, WSYNC_ERR_ABORTED,
                    "the producer was %s when %zu of %" PRIu32
                    " consumers had committed version %" PRId64,
                    reason == STOP_FOR_RELEASE ? "released" : "closed",
                    report != NULL ? report_takers(report) : 0, self->current.consumers,
                    self->current.key.version);
    }
    job_settle(&self->current, outcome, report);
}

static void send_job(background *self) {
    wsync_error outcome = self->current.failure;
    if (outcome.status == WSYNC_OK) {
        outcome.status = apply_refit(self, &outcome);
    }
    wsync_report *report = NULL;
    self->sent = self->current;
    send_front(self, &outcome, &report);
    pthread_mutex_lock(&self->lock);
    self->is_servable = self->producer->update.is_offered && self->newest == self->in_front;
    /* A caller that has waited for this delivery must find the front free. */
    self->holds_front = false;
    pthread_mutex_unlock(&self->lock);
    settle(self, &outcome, report);
}

static void catch_up(background *self) {
    wsync_error outcome = WSYNC_ERROR_INIT;
    pthread_mutex_lock(&self->lock);
    self->holds_front = self->is_servable;
    if (!self->is_servable) {
        error_write(&outcome, WSYNC_ERR_SUPERSEDED, "a newer snapshot is being taken");
    }
    pthread_mutex_unlock(&self->lock);
    wsync_report *report = NULL;
    send_front(self, &outcome, &report);
    bool leads = self->producer->resources.values.rank == 0;
    for (size_t i = 0; leads && report != NULL && i < report->consumer_count; i++) {
        if (outcome_counts(report->consumers[i]->outcome)) {
            log_write(WSYNC_LOG_INFO, "consumer %s caught up with version %" PRId64,
                      report->consumers[i]->name, report->version);
        }
    }
    wsync_report_destroy(report);
    if (outcome.status != WSYNC_OK && outcome.status != WSYNC_ERR_SUPERSEDED &&
        outcome.status != WSYNC_ERR_CANCELLED) {
        log_write(WSYNC_LOG_WARNING, "version %" PRId64 " could not be served again: %s",
                  self->sent.key.version, outcome.message);
    }
    /* A failure before the offer postpones no consumer, and would recur at once. */
    pthread_mutex_lock(&self->lock);
    self->is_servable = self->is_servable && self->producer->update.is_offered;
    pthread_mutex_unlock(&self->lock);
}

/* ---- Agreeing on a step ---- */

static int compare_keys(const job_key *a, const job_key *b) {
    if (a->highest != b->highest) {
        return a->highest < b->highest ? -1 : 1;
    }
    if (a->since != b->since) {
        return a->since < b->since ? -1 : 1;
    }
    return (a->version > b->version) - (a->version < b->version);
}

/* A snapshot goes out once all ranks have it, and is skipped once any has gone past it. */
static void advance_job(background *self) {
    const settings *values = &self->producer->resources.values;
    int32_t lacking = -1;
    for (int32_t rank = 0; rank < values->world_size; rank++) {
        const snapshot_state *cast = &self->rank_states[rank];
        int order = cast->has_job ? compare_keys(&cast->key, &self->current.key) : -1;
        if (order > 0) {
            job_supersede(&self->current);
            return;
        }
        lacking = order < 0 ? rank : lacking;
    }
    if (lacking < 0) {
        send_job(self);
    } else if (clock_now() - self->taken_at > LARGER(values->accept_timeout, values->timeout)) {
        wsync_error outcome = WSYNC_ERROR_INIT;
        error_write(&outcome, WSYNC_ERR_TIMEOUT,
                    "producer rank %d has no snapshot of version %" PRId64
                    "; all ranks must publish the same",
                    (int)lacking, self->current.key.version);
        settle(self, &outcome, NULL);
    }
}

static void take_step(background *self, snapshot_state own) {
    wsync_producer *producer = self->producer;
    const settings *values = &producer->resources.values;
    own.sees_consumer_behind =
        own.serves && values->rank == 0 && producer_has_consumer_behind(producer);
    self->rank_states[0] = own;
    self->attends = self->is_expected = false;
    wsync_error failure = WSYNC_ERROR_INIT;
    if (values->world_size > 1 &&
        rank_group_poll(producer->rank_group, own.has_job, &own, sizeof(own), self->rank_states,
                        &failure) != WSYNC_OK) {
        if (has_job(self)) {
            settle(self, &failure, NULL);
        }
        return;
    }
    self->attends = true;
    for (int32_t rank = 0; rank < values->world_size; rank++) {
        self->attends = self->attends && self->rank_states[rank].serves;
    }
    if (has_job(self)) {
        advance_job(self);
    } else if (self->attends && self->rank_states[0].sees_consumer_behind) {
        catch_up(self);
    }
}

void *background_work(void *context) {
    background *self = context;
    pthread_setname_np(pthread_self(), "wsync-snapshot");
    pthread_mutex_lock(&self->lock);
    for (await_turn(self); !atomic_load(&self->ends); await_turn(self)) {
        if (!has_job(self) && self->pending.delivery != NULL) {
            take_job(self);
        }
        if (!has_job(self) && !self->attends) {
            continue;
        }
        snapshot_state own = {.key = self->current.key,
                              .has_job = has_job(self),
                              .serves = self->is_servable && !self->wants_front &&
                                        self->stopping == STOP_NONE};
        pthread_mutex_unlock(&self->lock);
        take_step(self, own);
        pthread_mutex_lock(&self->lock);
    }
    pthread_mutex_unlock(&self->lock);
    /* The caller is waiting for this thread to end, and adds no more. */
    while (has_job(self) || self->pending.delivery != NULL) {
        if (!has_job(self)) {
            self->current = self->pending;
            self->pending.delivery = NULL;
        }
        settle(self, &(wsync_error){.status = WSYNC_ERR_CANCELLED}, NULL);
    }
    return NULL;
}

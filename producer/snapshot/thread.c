#include "producer/snapshot/thread.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/thread.h"
#include "producer/machine/report.h"
#include "producer/snapshot/delivery.h"

/* How often an idle thread looks for consumers that lack the last snapshot. */
#define SERVING_INTERVAL (25 * MILLISECOND)

struct snapshot_thread {
    resources *own;
    send_state *send;
    const snapshot_buffers *buffers;
    waiter *callers;
    pthread_t thread;

    /* The thread's, and the caller's while the thread is stopped. */
    tensor_list front;
    layout_change due;
    wsync_stream stream;
    snapshot_job current;
    int64_t taken_at;
    wsync_delivery *again; /* of the offer that the caller has asked for, in this step; or NULL */
    snapshot_job sent; /* the last that was, or that failed in the attempt; its delivery is stale */
    snapshot_state told;    /* to the other ranks */
    snapshot_state *states; /* of all ranks */
    schedule_step step;
    atomic_bool never_cancelled; /* so that a cancel is left for the caller's own waits */

    /* Under the lock, which is taken after the event loop's. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    snapshot_job pending;
    wsync_delivery *pending_again;
    layout_change pending_change;
    bool holds_front; /* the thread is using the front buffers */
    bool wants_front; /* the caller is waiting for them */
    bool is_outdated; /* a newer job has come since the thread took its last */
    bool is_copying;  /* from the back to the front */
    bool is_servable; /* the front is the producer's latest update */
    bool is_resting;  /* the thread touches nothing until there is a job */
    stop_reason stopping;
    int64_t closed_at;
    atomic_bool stops_copying;
    atomic_bool ends;
};

static void settle(snapshot_job *job, const wsync_error *outcome, wsync_report *report) {
    delivery_settle(job->delivery, outcome, report, job->is_told || job->by_invitation);
    job->delivery = NULL;
}

static void supersede(snapshot_job *job) {
    if (job->delivery != NULL) {
        wsync_error outcome = WSYNC_ERROR_INIT;
        error_write(&outcome, WSYNC_ERR_SUPERSEDED,
                    "version %" PRId64 " was superseded before it was offered", job->key.version);
        settle(job, &outcome, NULL);
    }
}

static void refuse_offer(wsync_delivery **delivery) {
    if (*delivery != NULL) {
        wsync_error outcome = WSYNC_ERROR_INIT;
        error_write(&outcome, WSYNC_ERR_SUPERSEDED, "the snapshot is no longer there to offer");
        delivery_settle(*delivery, &outcome, NULL, true);
        *delivery = NULL;
    }
}

/* Makes `earlier` the two changes together, and leaves `later` zeroed. */
static void merge_changes(layout_change *earlier, layout_change *later) {
    if (later->list.id != 0) {
        tensor_list_destroy(&earlier->list);
        earlier->list = later->list;
    }
    buffer_segment **end = &earlier->unused;
    while (*end != NULL) {
        end = &(*end)->next;
    }
    *end = later->unused;
    *later = (layout_change){0};
}

static bool has_job(const snapshot_thread *self) {
    return self->current.delivery != NULL;
}

/* ---- On the thread: taking a job ---- */

/* With the lock held. */
static void await_turn(snapshot_thread *self) {
    self->holds_front = has_job(self);
    pthread_cond_broadcast(&self->changed);
    if (has_job(self) || self->step.joins_at_once) {
        return;
    }
    if (self->step.joins_next_exchange && self->pending.delivery == NULL &&
        self->pending_again == NULL && self->stopping == STOP_NONE) {
        condition_wait(&self->changed, &self->lock, SERVING_INTERVAL);
    }
    self->is_resting = !self->step.joins_next_exchange;
    while (self->is_resting && self->pending.delivery == NULL && !atomic_load(&self->ends)) {
        self->is_servable = false;
        refuse_offer(&self->pending_again);
        pthread_cond_broadcast(&self->changed);
        pthread_cond_wait(&self->changed, &self->lock);
    }
    self->is_resting = false;
}

static wsync_status bring_to_front(snapshot_thread *self, wsync_error *error) {
    resources *own = self->own;
    TRY(resources_claim_gpu(own, self->current.gpu, NULL, error));
    if (own->gpu != WSYNC_CPU && self->stream == NULL) {
        TRY(device_gpus()->stream_create(own->gpu, &self->stream, error));
    }
    return self->current.side == BUFFER_FRONT
               ? WSYNC_OK
               : snapshot_buffers_copy_to_front(self->buffers, self->stream, &self->stops_copying,
                                                &own->event_loop.waiter, error);
}

/* With the lock held, which it lets go of while it copies. */
static void take_job(snapshot_thread *self) {
    self->current = self->pending;
    self->pending.delivery = NULL;
    self->taken_at = clock_now();
    self->is_outdated = false;
    self->holds_front = true;
    merge_changes(&self->due, &self->pending_change);
    wsync_error *failure = &self->current.failure;
    if (failure->status != WSYNC_OK) {
        return;
    }
    self->is_copying = self->current.side == BUFFER_BACK;
    atomic_store(&self->stops_copying, false);
    pthread_mutex_unlock(&self->lock);
    failure->status = bring_to_front(self, failure);
    pthread_mutex_lock(&self->lock);
    if (self->is_copying && atomic_load(&self->stops_copying)) {
        supersede(&self->current);
        self->holds_front = false;
    }
    self->is_copying = false;
    pthread_cond_broadcast(&self->changed);
}

/* ---- On the thread: sending ---- */

/* With both locks held. A close waits for a consumer that is busy, but only briefly for one that
 * has not connected. */
static bool may_be_delivered(const snapshot_thread *self) {
    const producer_machine *machine = send_machine(self->send);
    size_t present = 0;
    FOR_PEERS(known, machine) {
        present += peer_is_in_update(known) && !known->silent;
    }
    return present >= self->current.consumers ||
           clock_now() - self->closed_at < machine->values->accept_grace;
}

static bool should_withdraw(void *context) {
    snapshot_thread *self = context;
    pthread_mutex_lock(&self->lock);
    bool is_awaited =
        has_job(self) && (self->stopping == STOP_FOR_PARTIAL ||
                          (self->stopping == STOP_TO_DELIVER && may_be_delivered(self)));
    bool result =
        self->is_outdated || self->wants_front || (self->stopping != STOP_NONE && !is_awaited);
    pthread_mutex_unlock(&self->lock);
    return result;
}

static wsync_status change_layout(snapshot_thread *self, wsync_error *error) {
    if (self->due.list.id == 0) {
        return WSYNC_OK;
    }
    TRY(route_table_unmap(send_routes(self->send), &self->front, error));
    tensor_list_destroy(&self->front);
    self->front = self->due.list;
    self->due.list = (tensor_list){0};
    buffer_segments_free(&self->due.unused);
    return WSYNC_OK;
}

static wsync_delivery **open_delivery(snapshot_thread *self) {
    return has_job(self) ? &self->current.delivery : &self->again;
}

static wsync_status let_caller_invite(void *context, uint64_t listing, wsync_error *error) {
    snapshot_thread *self = context;
    return delivery_await_invitations(*open_delivery(self), listing, &self->ends, error);
}

/* `outcome` may be a failure already, which the other ranks learn. */
static wsync_report *offer_front(snapshot_thread *self, bool is_repeat, wsync_error *outcome) {
    /* The caller may have paused an engine for its invitation, so that is never withdrawn. */
    bool invites = self->sent.by_invitation;
    send_terms terms = {.options = WSYNC_PUBLISH_OPTIONS_INIT,
                        .revision = self->sent.revision,
                        .policy = {is_repeat, invites ? NULL : should_withdraw, self},
                        .is_agreed = true};
    terms.options.before_offer = invites ? let_caller_invite : NULL;
    terms.options.context = self;
    terms.options.version = self->sent.key.version;
    terms.options.stream = self->stream;
    terms.options.consumers = self->current.consumers;
    /* Consumers must know this of the caller's tensors, and not of their copies. */
    self->front.is_disjoint = self->sent.is_disjoint;
    wsync_report *report = NULL;
    send_begin(self->send, &terms);
    outcome->status = send_whole_list(self->send, &self->front, outcome, &report, outcome);
    return report;
}

/* Whether rank 0's caller has asked for a further offer. If so, its delivery is now the open one.
 */
static bool goes_on_offering(snapshot_thread *self, const wsync_error *outcome,
                             wsync_report *report) {
    wsync_delivery **open = open_delivery(self);
    wsync_delivery *next = *open != NULL ? delivery_take_next(*open) : NULL;
    int32_t goes_on = next != NULL;
    wsync_error failure = WSYNC_ERROR_INIT;
    if (rank_group_take_largest(send_rank_group(self->send), &goes_on, 1, &failure) != WSYNC_OK) {
        if (next != NULL) {
            delivery_settle(next, &failure, NULL, true);
        }
        return false;
    }
    if (next != NULL) {
        delivery_settle(*open, outcome, report, true);
        *open = next;
    } else if (goes_on) {
        wsync_report_destroy(report);
    }
    return goes_on;
}

/* With no job this is a catch-up. Gives the report of the last offer. */
static wsync_report *send_front(snapshot_thread *self, wsync_error *outcome) {
    wsync_report *report = offer_front(self, !has_job(self), outcome);
    while (self->sent.by_invitation && goes_on_offering(self, outcome, report)) {
        *outcome = (wsync_error)WSYNC_ERROR_INIT;
        report = offer_front(self, true, outcome);
    }
    return report;
}

/* A job that a release or a close has ended was aborted, not superseded: no newer one follows. */
static void end_job(snapshot_thread *self, wsync_error *outcome, wsync_report *report) {
    pthread_mutex_lock(&self->lock);
    bool is_last = !self->is_outdated;
    stop_reason reason = self->stopping;
    pthread_mutex_unlock(&self->lock);
    if (outcome->status == WSYNC_ERR_CANCELLED ||
        (outcome->status == WSYNC_ERR_SUPERSEDED && is_last && reason >= STOP_FOR_RELEASE)) {
        error_write(outcome, WSYNC_ERR_ABORTED,
                    "the producer was %s when %zu of %" PRIu32
                    " consumers had committed version %" PRId64,
                    reason == STOP_FOR_RELEASE ? "released" : "closed",
                    report != NULL ? report_counted(report) : 0, self->current.consumers,
                    self->current.key.version);
    }
    settle(&self->current, outcome, report);
}

static void send_job(snapshot_thread *self) {
    wsync_error outcome = self->current.failure;
    if (outcome.status == WSYNC_OK) {
        outcome.status = change_layout(self, &outcome);
    }
    self->sent = self->current;
    wsync_report *report = send_front(self, &outcome);
    pthread_mutex_lock(&self->lock);
    self->is_servable = send_was_offered(self->send) && !self->is_outdated;
    /* A caller that has waited for this delivery must find the front free. */
    self->holds_front = false;
    pthread_mutex_unlock(&self->lock);
    end_job(self, &outcome, report);
}

static void log_catch_up(const snapshot_thread *self, const wsync_error *outcome,
                         const wsync_report *report) {
    for (size_t i = 0; self->own->values.rank == 0 && report != NULL && i < report->consumer_count;
         i++) {
        if (outcome_counts(report->consumers[i]->outcome)) {
            log_write(WSYNC_LOG_INFO, "consumer %s caught up with version %" PRId64,
                      report->consumers[i]->name, report->version);
        }
    }
    if (outcome->status != WSYNC_OK && outcome->status != WSYNC_ERR_SUPERSEDED &&
        outcome->status != WSYNC_ERR_CANCELLED) {
        log_write(WSYNC_LOG_WARNING, "version %" PRId64 " could not be served again: %s",
                  self->sent.key.version, outcome->message);
    }
}

static void catch_up(snapshot_thread *self) {
    wsync_error outcome = WSYNC_ERROR_INIT;
    pthread_mutex_lock(&self->lock);
    self->holds_front = self->is_servable;
    if (!self->is_servable) {
        error_write(&outcome, WSYNC_ERR_SUPERSEDED, "a newer snapshot is being taken");
    }
    pthread_mutex_unlock(&self->lock);
    wsync_report *report = send_front(self, &outcome);
    /* Only a failed offer delays a consumer's next catch-up. After an earlier failure, stop
     * serving, or the same attempt would follow at once. */
    pthread_mutex_lock(&self->lock);
    self->is_servable = self->is_servable && send_was_offered(self->send);
    self->holds_front = false;
    pthread_mutex_unlock(&self->lock);
    if (self->again != NULL) {
        delivery_settle(self->again, &outcome, report, true);
        self->again = NULL;
    } else {
        log_catch_up(self, &outcome, report);
        wsync_report_destroy(report);
    }
}

static wsync_status exchange_states(void *context, wsync_error *error) {
    snapshot_thread *self = context;
    return rank_group_gather(send_rank_group(self->send), &self->told, sizeof(self->told),
                             self->states, error);
}

static void take_step(snapshot_thread *self, snapshot_state own) {
    const settings *values = &self->own->values;
    own.sees_consumer_behind =
        own.serves && values->rank == 0 &&
        (self->sent.by_invitation ? self->again != NULL : send_has_consumer_behind(self->send));
    self->told = own;
    self->step = (schedule_step){0};
    wsync_error failure = WSYNC_ERROR_INIT;
    if (rank_group_arrive(send_rank_group(self->send), own.has_job, exchange_states, self,
                          &failure) == WSYNC_OK) {
        self->step = schedule_decide(self->states, values->world_size, values->rank);
    }
    if (self->step.action == SCHEDULE_SEND) {
        send_job(self);
    } else if (self->step.action == SCHEDULE_CATCH_UP) {
        catch_up(self);
    } else if (self->step.action == SCHEDULE_SKIP) {
        supersede(&self->current);
    } else if (self->step.action == SCHEDULE_WAIT &&
               clock_now() - self->taken_at > LARGER(values->accept_timeout, values->timeout)) {
        error_write(&failure, WSYNC_ERR_TIMEOUT,
                    "producer rank %d has no snapshot of version %" PRId64
                    "; all ranks must publish the same",
                    (int)self->step.lacking_rank, self->current.key.version);
    }
    if (failure.status != WSYNC_OK && has_job(self)) {
        end_job(self, &failure, NULL);
    }
}

static void *run(void *context) {
    snapshot_thread *self = context;
    pthread_setname_np(pthread_self(), "wsync-snapshot");
    pthread_mutex_lock(&self->lock);
    for (await_turn(self); !atomic_load(&self->ends); await_turn(self)) {
        if (!has_job(self) && self->pending.delivery != NULL) {
            take_job(self);
        }
        if (!has_job(self) && !self->step.joins_next_exchange) {
            continue;
        }
        snapshot_state own = {.key = self->current.key,
                              .has_job = has_job(self),
                              .serves = self->is_servable && !self->wants_front &&
                                        self->stopping == STOP_NONE};
        self->again = self->pending_again;
        self->pending_again = NULL;
        /* Before a job's offer, which may wait for the very thread that has asked. */
        if (!own.serves || own.has_job) {
            refuse_offer(&self->again);
        }
        pthread_mutex_unlock(&self->lock);
        take_step(self, own);
        refuse_offer(&self->again);
        pthread_mutex_lock(&self->lock);
    }
    self->is_servable = false;
    refuse_offer(&self->pending_again);
    pthread_mutex_unlock(&self->lock);
    /* The caller is waiting for this thread to end, and submits no more. */
    while (has_job(self) || self->pending.delivery != NULL) {
        if (!has_job(self)) {
            self->current = self->pending;
            self->pending.delivery = NULL;
        }
        end_job(self, &(wsync_error){.status = WSYNC_ERR_CANCELLED}, NULL);
    }
    return NULL;
}

/* ---- On the caller's thread ---- */

static void free_memory(snapshot_thread *self) {
    tensor_list_destroy(&self->front);
    merge_changes(&self->due, &self->pending_change);
    tensor_list_destroy(&self->due.list);
    buffer_segments_free(&self->due.unused);
    if (self->stream != NULL) {
        device_gpus()->stream_destroy(self->own->gpu, self->stream);
        self->stream = NULL;
    }
}

void snapshot_thread_destroy(snapshot_thread *self) {
    free_memory(self);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

wsync_status snapshot_thread_create(snapshot_thread **made, resources *own, send_state *send,
                                    const snapshot_buffers *buffers, waiter *callers,
                                    wsync_error *error) {
    snapshot_thread *self =
        calloc(1, sizeof(*self) + (size_t)own->values.world_size * sizeof(snapshot_state));
    if (self == NULL) {
        return error_no_memory(error);
    }
    *self = (snapshot_thread){.own = own,
                              .send = send,
                              .buffers = buffers,
                              .callers = callers,
                              .states = (snapshot_state *)(self + 1),
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .is_resting = true};
    condition_init(&self->changed);
    if (!thread_start(&self->thread, run, self)) {
        wsync_status status = error_from_errno(error, "cannot start the thread for snapshots");
        snapshot_thread_destroy(self);
        return status;
    }
    *made = self;
    return WSYNC_OK;
}

static bool observe(void *context, const wsync_progress *progress) {
    (void)progress;
    return !atomic_load(&((snapshot_thread *)context)->ends);
}

wsync_status snapshot_thread_resume(snapshot_thread *self, wsync_error *error) {
    TRY(route_table_map(send_routes(self->send), &self->front, false, error));
    waiter *shared = &self->own->event_loop.waiter;
    shared->cancel_flag = &self->never_cancelled;
    shared->observer = observe;
    shared->context = self;
    return WSYNC_OK;
}

/* With the lock held: makes the thread look again, wherever it waits. */
static void notify(snapshot_thread *self) {
    pthread_cond_broadcast(&self->changed);
    if (self->holds_front) {
        event_loop_wake_from_any_thread(&self->own->event_loop);
    }
}

/* With the lock held: lets go of it to call the observer, and fails if the wait is cancelled. The
 * caller's waits need no deadline, since they end by the thread's own. */
static wsync_status check_caller(snapshot_thread *self, wsync_error *error) {
    pthread_mutex_unlock(&self->lock);
    wsync_status status = waiter_check(self->callers, clock_now(), error);
    pthread_mutex_lock(&self->lock);
    return status;
}

static bool is_stopped(const snapshot_thread *self) {
    return self->is_resting && self->pending.delivery == NULL;
}

wsync_status snapshot_thread_stop(snapshot_thread *self, stop_reason reason, wsync_error *error) {
    wsync_status status = WSYNC_OK;
    pthread_mutex_lock(&self->lock);
    self->stopping = reason;
    notify(self);
    while (status == WSYNC_OK && !is_stopped(self)) {
        condition_wait(&self->changed, &self->lock, WAITER_INTERVAL);
        status = is_stopped(self) ? WSYNC_OK : check_caller(self, error);
    }
    self->stopping = STOP_NONE;
    pthread_mutex_unlock(&self->lock);
    TRY(status);
    waiter *shared = &self->own->event_loop.waiter;
    shared->cancel_flag = NULL;
    shared->observer = self->own->values.observer;
    shared->context = self->own->values.observer_context;
    return WSYNC_OK;
}

wsync_status snapshot_thread_release(snapshot_thread *self, wsync_error *error) {
    TRY(route_table_unmap(send_routes(self->send), &self->front, error));
    free_memory(self);
    return WSYNC_OK;
}

void snapshot_thread_end(snapshot_thread *self) {
    pthread_mutex_lock(&self->lock);
    self->stopping = STOP_TO_DELIVER;
    self->closed_at = clock_now();
    notify(self);
    int64_t deadline = self->closed_at + self->own->values.timeout;
    for (int64_t now = self->closed_at; !is_stopped(self) && now < deadline; now = clock_now()) {
        condition_wait(&self->changed, &self->lock, SMALLER(deadline - now, WAITER_INTERVAL));
        if (self->stopping == STOP_TO_DELIVER && check_caller(self, NULL) != WSYNC_OK) {
            self->stopping = STOP_FOR_CLOSE;
            notify(self);
        }
    }
    atomic_store(&self->ends, true);
    notify(self);
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->thread, NULL);
}

static bool is_front_taken(const snapshot_thread *self) {
    return self->holds_front ||
           (self->pending.delivery != NULL && self->pending.side == BUFFER_FRONT);
}

static bool has_no_free_side(const snapshot_thread *self) {
    return self->is_copying || (self->own->values.snapshots == 1 && is_front_taken(self));
}

wsync_status snapshot_thread_claim_side(snapshot_thread *self, buffer_side *side,
                                        wsync_error *error) {
    wsync_status status = WSYNC_OK;
    pthread_mutex_lock(&self->lock);
    while (status == WSYNC_OK && has_no_free_side(self)) {
        /* A snapshot that is still being copied to the front would only be superseded. */
        atomic_store(&self->stops_copying, true);
        if (self->own->values.snapshots == 1 && !self->wants_front) {
            self->wants_front = true;
            notify(self);
        }
        condition_wait(&self->changed, &self->lock, WAITER_INTERVAL);
        status = has_no_free_side(self) ? check_caller(self, error) : WSYNC_OK;
    }
    self->wants_front = false;
    if (status == WSYNC_OK) {
        *side = is_front_taken(self) ? BUFFER_BACK : BUFFER_FRONT;
        self->is_servable = self->is_servable && *side == BUFFER_BACK;
        if (self->pending.side == BUFFER_BACK) {
            supersede(&self->pending);
        }
    }
    pthread_mutex_unlock(&self->lock);
    return status;
}

void snapshot_thread_submit(snapshot_thread *self, const snapshot_job *job, layout_change *change) {
    pthread_mutex_lock(&self->lock);
    supersede(&self->pending);
    self->pending = *job;
    self->is_outdated = true;
    self->is_servable = false;
    merge_changes(&self->pending_change, change);
    notify(self);
    pthread_mutex_unlock(&self->lock);
}

void snapshot_thread_offer_again(snapshot_thread *self, wsync_delivery *delivery) {
    pthread_mutex_lock(&self->lock);
    refuse_offer(&self->pending_again);
    self->pending_again = delivery;
    if (!self->is_servable) {
        refuse_offer(&self->pending_again);
    }
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

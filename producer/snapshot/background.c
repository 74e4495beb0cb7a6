/* The background's life, and the passing of the producer between the caller and the worker. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>

#include "producer/snapshot/background_parts.h"

void job_settle(job *self, const wsync_error *outcome, wsync_report *report) {
    delivery_settle(self->delivery, outcome, report, self->is_told);
    self->delivery = NULL;
}

void job_supersede(job *self) {
    if (self->delivery != NULL) {
        wsync_error outcome = WSYNC_ERROR_INIT;
        error_write(&outcome, WSYNC_ERR_SUPERSEDED,
                    "version %" PRId64 " was superseded before it was offered", self->key.version);
        job_settle(self, &outcome, NULL);
    }
}

void refit_absorb(refit *self, refit *later) {
    if (later->listed.id != 0) {
        source_destroy(&self->listed);
        self->listed = later->listed;
    }
    snapshot_store_segment **end = &self->retired;
    while (*end != NULL) {
        end = &(*end)->next;
    }
    *end = later->retired;
    *later = (refit){0};
}

bool background_is_active(const wsync_producer *producer) {
    return producer->background != NULL && producer->background->is_active;
}

resources *background_callers_resources(wsync_producer *producer) {
    return background_is_active(producer) ? &producer->background->callers : &producer->resources;
}

static wsync_status start(background *self, wsync_error *error) {
    resources *own = &self->producer->resources;
    resources *callers = &self->callers;
    callers->values = own->values;
    callers->pool = copy_pool_create(own->values.threads);
    waiter_init(&callers->event_loop.waiter, own->values.observer, own->values.observer_context);
    callers->event_loop.waiter.heeded = &own->event_loop.waiter.cancelled;
    snapshot_init(&self->copies, callers, &self->producer->narrowing);
    self->last_key.highest = INT64_MIN;
    self->is_resting = true;
    pthread_mutex_init(&self->lock, NULL);
    condition_init(&self->changed);
    self->rank_states = calloc((size_t)own->values.world_size, sizeof(*self->rank_states));
    if (callers->pool == NULL || self->rank_states == NULL) {
        return error_no_memory(error);
    }
    copy_pool_set_alone(callers->pool, true);
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&self->thread, NULL, background_work, self);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = failure;
    return failure == 0 ? WSYNC_OK
                        : error_from_errno(error, "cannot start the thread for snapshots");
}

static wsync_status create(wsync_producer *producer, wsync_error *error) {
    producer->background = calloc(1, sizeof(*producer->background));
    if (producer->background == NULL) {
        return error_no_memory(error);
    }
    producer->background->producer = producer;
    wsync_status status = start(producer->background, error);
    if (status != WSYNC_OK) {
        background_destroy(producer);
    }
    return status;
}

static bool observe_worker(void *context, const wsync_progress *progress) {
    (void)progress;
    background *self = context;
    return !atomic_load(&self->ends);
}

wsync_status background_activate(wsync_producer *producer, wsync_error *error) {
    if (background_is_active(producer)) {
        return WSYNC_OK;
    }
    TRY(producer->background == NULL ? create(producer, error) : WSYNC_OK);
    TRY(producer_make_mappable(producer, &producer->snapshot, error));
    background *self = producer->background;
    waiter *workers = &producer->resources.event_loop.waiter;
    workers->heeded = &self->unset;
    workers->observer = observe_worker;
    workers->context = self;
    self->callers.gpu = producer->resources.gpu;
    self->is_active = true;
    return WSYNC_OK;
}

static void deactivate(background *self) {
    resources *own = &self->producer->resources;
    own->event_loop.waiter.heeded = NULL;
    own->event_loop.waiter.observer = own->values.observer;
    own->event_loop.waiter.context = own->values.observer_context;
    own->gpu = own->gpu != WSYNC_CPU ? own->gpu : self->callers.gpu;
    self->is_active = false;
}

void background_notify(background *self) {
    pthread_cond_broadcast(&self->changed);
    if (self->holds_front) {
        event_loop_wake_from_any_thread(&self->producer->resources.event_loop);
    }
}

wsync_status background_check_caller(background *self, wsync_error *error) {
    pthread_mutex_unlock(&self->lock);
    wsync_status status = waiter_check(&self->callers.event_loop.waiter, clock_now(), error);
    pthread_mutex_lock(&self->lock);
    return status;
}

static bool is_stopped(const background *self) {
    return self->is_resting && self->pending.delivery == NULL;
}

wsync_status background_stop(wsync_producer *producer, stop_reason reason, wsync_error *error) {
    if (!background_is_active(producer)) {
        return WSYNC_OK;
    }
    background *self = producer->background;
    wsync_status status = WSYNC_OK;
    pthread_mutex_lock(&self->lock);
    self->stopping = reason;
    background_notify(self);
    while (status == WSYNC_OK && !is_stopped(self)) {
        condition_wait(&self->changed, &self->lock, WAITER_INTERVAL);
        status = is_stopped(self) ? WSYNC_OK : background_check_caller(self, error);
    }
    self->stopping = STOP_NONE;
    pthread_mutex_unlock(&self->lock);
    TRY(status);
    deactivate(self);
    return WSYNC_OK;
}

static void release_memory(background *self) {
    source_destroy(&self->producer->snapshot);
    refit_absorb(&self->due, &self->pending_refit);
    source_destroy(&self->due.listed);
    snapshot_store_free(&self->due.retired);
    snapshot_release(&self->copies);
    if (self->stream != NULL) {
        device_gpus()->stream_destroy(self->producer->resources.gpu, self->stream);
        self->stream = NULL;
    }
}

wsync_status background_release(wsync_producer *producer, wsync_error *error) {
    if (producer->background != NULL) {
        TRY(background_stop(producer, STOP_FOR_RELEASE, error));
        TRY(producer_make_mappable(producer, &producer->registered, error));
        release_memory(producer->background);
    }
    return WSYNC_OK;
}

/* With the lock held. */
static void await_stop(background *self, int64_t deadline) {
    for (int64_t now = clock_now(); !is_stopped(self) && now < deadline; now = clock_now()) {
        condition_wait(&self->changed, &self->lock, SMALLER(deadline - now, WAITER_INTERVAL));
        if (self->stopping == STOP_TO_DELIVER && background_check_caller(self, NULL) != WSYNC_OK) {
            self->stopping = STOP_FOR_CLOSE;
            background_notify(self);
        }
    }
}

void background_end(wsync_producer *producer) {
    background *self = producer->background;
    if (self == NULL) {
        return;
    }
    pthread_mutex_lock(&self->lock);
    self->stopping = STOP_TO_DELIVER;
    self->closed_at = clock_now();
    background_notify(self);
    await_stop(self, self->closed_at + producer->resources.values.timeout);
    atomic_store(&self->ends, true);
    background_notify(self);
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->thread, NULL);
}

void background_destroy(wsync_producer *producer) {
    background *self = producer->background;
    if (self != NULL) {
        release_memory(self);
        resources_destroy(&self->callers);
        pthread_cond_destroy(&self->changed);
        pthread_mutex_destroy(&self->lock);
        free(self->rank_states);
        free(self);
        producer->background = NULL;
    }
}

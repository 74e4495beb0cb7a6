/* The caller's side of a snapshot: find a side of the snapshot store, write it, and hand it
 * over. */
#include "producer/contents.h"
#include "producer/send/sending.h"
#include "producer/snapshot/background_parts.h"

static bool is_front_taken(const background *self) {
    return self->holds_front ||
           (self->pending.delivery != NULL && self->pending.side == SNAPSHOT_STORE_FRONT);
}

static bool must_wait(const background *self) {
    return self->is_forwarding || (self->callers.values.snapshots == 1 && is_front_taken(self));
}

/* With the lock held. */
static wsync_status await_side(background *self, wsync_error *error) {
    wsync_status status = WSYNC_OK;
    while (status == WSYNC_OK && must_wait(self)) {
        /* What is being brought forward has not been offered, so it is superseded anyway. */
        atomic_store(&self->drops_forwarding, true);
        if (self->callers.values.snapshots == 1 && !self->wants_front) {
            self->wants_front = true;
            background_notify(self);
        }
        condition_wait(&self->changed, &self->lock, WAITER_INTERVAL);
        status = must_wait(self) ? background_check_caller(self, error) : WSYNC_OK;
    }
    self->wants_front = false;
    return status;
}

static wsync_status claim_side(background *self, wsync_error *error) {
    pthread_mutex_lock(&self->lock);
    wsync_status status = await_side(self, error);
    if (status == WSYNC_OK) {
        self->written.side = is_front_taken(self) ? SNAPSHOT_STORE_BACK : SNAPSHOT_STORE_FRONT;
        self->is_servable = self->is_servable && self->written.side == SNAPSHOT_STORE_BACK;
        if (self->pending.side == SNAPSHOT_STORE_BACK) {
            job_supersede(&self->pending);
        }
    }
    pthread_mutex_unlock(&self->lock);
    return status;
}

/* Unless this fails, conclude must follow. */
static wsync_status open_job(wsync_producer *producer, const wsync_publish_options *given,
                             wsync_publish_options *options, wsync_delivery **delivery,
                             wsync_error *error) {
    if (delivery != NULL) {
        *delivery = NULL;
    }
    uint64_t revision = 0;
    TRY(sending_check(producer, given, options, &revision, error));
    if (options->before_offer != NULL) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "before_offer needs a publish that waits: a snapshot is offered in the "
                         "background, and to every consumer");
    }
    if (options->partial) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "a partial update cannot be published without waiting: a snapshot may be "
                         "skipped, and serves consumers that join late, so it must be whole");
    }
    TRY(background_activate(producer, error));
    background *self = producer->background;
    int64_t version = options->version;
    job_key last = self->last_key;
    self->last_key = version > last.highest ? (job_key){version, 0, version}
                                            : (job_key){last.highest, last.since + 1, version};
    uint32_t consumers =
        options->consumers != 0 ? options->consumers : self->callers.values.consumers;
    self->written = (job){.key = self->last_key,
                          .revision = revision,
                          .consumers = consumers,
                          .failure = WSYNC_ERROR_INIT};
    return delivery_create(version, &producer->resources.event_loop.waiter.cancelled,
                           &self->written.delivery, error);
}

static void hand_over(background *self, refit *change) {
    pthread_mutex_lock(&self->lock);
    job_supersede(&self->pending);
    self->written.number = ++self->newest;
    self->pending = self->written;
    self->is_servable = false;
    refit_absorb(&self->pending_refit, change);
    background_notify(self);
    pthread_mutex_unlock(&self->lock);
}

static wsync_status complete(background *self, refit *change, wsync_error *error) {
    resources *own = &self->callers;
    /* Here, since the worker's thread has another current GPU. */
    TRY(sending_claim_gpu_if_forced(own, error));
    self->written.gpu = own->gpu;
    /* The caller hears of it at once. The tensors of several ranks are judged when they meet. */
    if (own->values.world_size == 1 && !self->copies.is_described) {
        TRY(contents_check_full(&self->producer->narrowing, &self->copies.held, error));
    }
    TRY(snapshot_finish(&self->copies, &change->listed, error));
    if (change->listed.list.views != NULL) {
        change->listed.id = change->listed.manifest_id = ++self->producer->last_id;
        snapshot_store_retire(&self->copies.snapshot_store, &change->retired);
    }
    return WSYNC_OK;
}

/* `status` is that of the writing, and its cause is in the job's `failure`. */
static wsync_status conclude(background *self, wsync_status status, wsync_delivery **delivery,
                             wsync_error *error) {
    job *written = &self->written;
    refit change = {0};
    status = status == WSYNC_OK ? complete(self, &change, &written->failure) : status;
    written->failure.status = status;
    written->is_told = status != WSYNC_OK;
    if (status != WSYNC_OK) {
        snapshot_abandon(&self->copies);
    } else if (delivery != NULL) {
        *delivery = delivery_share(written->delivery);
    }
    /* Other ranks would wait for this version. */
    if (status == WSYNC_OK || self->callers.values.world_size > 1) {
        hand_over(self, &change);
    } else {
        job_settle(written, &written->failure, NULL);
    }
    return status == WSYNC_OK ? WSYNC_OK : error_copy(error, &written->failure);
}

static wsync_status copy(background *self, const source *listed, wsync_stream stream,
                         wsync_error *error) {
    const read_check *check = &self->producer->read_check;
    TRY(claim_side(self, error));
    self->written.is_disjoint = listed->is_disjoint;
    TRY(snapshot_copy(&self->copies, self->written.side, listed, stream, error));
    TRY(plan_runner_drain(&self->copies.plan_runner, error));
    return check->run != NULL ? check->run(check->context, error) : WSYNC_OK;
}

/* `status` is that of making the list. */
static wsync_status take(background *self, const source *listed, wsync_status status,
                         wsync_stream stream, wsync_delivery **delivery, wsync_error *error) {
    wsync_error *failure = &self->written.failure;
    device_trace_begin("weightsync snapshot");
    status = status == WSYNC_OK ? copy(self, listed, stream, failure) : status;
    status = conclude(self, status, delivery, error);
    device_trace_end();
    return status;
}

wsync_status wsync_producer_snapshot(wsync_producer *producer, const wsync_publish_options *options,
                                     wsync_delivery **delivery, wsync_error *error) {
    wsync_publish_options checked;
    TRY(open_job(producer, options, &checked, delivery, error));
    background *self = producer->background;
    wsync_status status =
        producer->registered.id != 0
            ? WSYNC_OK
            : error_set(&self->written.failure, WSYNC_ERR_INVALID, "no tensors are registered");
    return take(self, &producer->registered, status, checked.stream, delivery, error);
}

wsync_status wsync_producer_snapshot_views(wsync_producer *producer, const wsync_view *views,
                                           size_t count, const wsync_publish_options *options,
                                           wsync_delivery **delivery, wsync_error *error) {
    wsync_publish_options checked;
    TRY(open_job(producer, options, &checked, delivery, error));
    background *self = producer->background;
    wsync_status status =
        producer_list_transient(producer, views, count, true, &self->written.failure);
    return take(self, &producer->transient, status, checked.stream, delivery, error);
}

wsync_status wsync_producer_begin_snapshot(wsync_producer *producer,
                                           const wsync_publish_options *options,
                                           wsync_error *error) {
    wsync_publish_options checked;
    TRY(open_job(producer, options, &checked, NULL, error));
    background *self = producer->background;
    wsync_status status = claim_side(self, &self->written.failure);
    if (status != WSYNC_OK) {
        return conclude(self, status, NULL, error);
    }
    snapshot_begin(&self->copies);
    self->is_adding = true;
    return WSYNC_OK;
}

bool background_is_adding(const wsync_producer *producer) {
    return producer->background != NULL && producer->background->is_adding &&
           !resources_is_inherited(&producer->resources);
}

wsync_status background_add(wsync_producer *producer, const wsync_view *view, wsync_stream stream,
                            wsync_error *error) {
    background *self = producer->background;
    wsync_error *failure = &self->written.failure;
    if (failure->status == WSYNC_OK) {
        failure->status = snapshot_add(&self->copies, self->written.side, view, stream, failure);
    }
    return failure->status == WSYNC_OK ? WSYNC_OK : error_copy(error, failure);
}

wsync_status wsync_producer_finish_snapshot(wsync_producer *producer, wsync_delivery **delivery,
                                            wsync_error *error) {
    if (delivery != NULL) {
        *delivery = NULL;
    }
    if (!background_is_adding(producer)) {
        return error_set(error, WSYNC_ERR_INVALID, "no snapshot has been begun");
    }
    background *self = producer->background;
    self->is_adding = false;
    return conclude(self, self->written.failure.status, delivery, error);
}

void background_abort(wsync_producer *producer, const char *reason) {
    if (background_is_adding(producer)) {
        background *self = producer->background;
        self->is_adding = false;
        error_write(&self->written.failure, WSYNC_ERR_ABORTED, "%s",
                    reason != NULL ? reason : "no reason given");
        (void)conclude(self, WSYNC_ERR_ABORTED, NULL, NULL);
    }
}

#include "producer/snapshot/snapshots.h"

#include "producer/snapshot/delivery.h"

static wsync_status create_thread(snapshots *self, wsync_error *error) {
    resources *own = self->own;
    resources *callers = &self->callers;
    callers->values = own->values;
    callers->pool = callers->pool != NULL ? callers->pool : copy_pool_create(own->values.threads);
    if (callers->pool == NULL) {
        return error_no_memory(error);
    }
    copy_pool_set_alone(callers->pool, true);
    waiter_init(&callers->event_loop.waiter, own->values.observer, own->values.observer_context);
    callers->event_loop.waiter.cancel_flag = &own->event_loop.waiter.cancelled;
    snapshot_writer_init(&self->writer, callers, self->rules);
    self->last_key = SNAPSHOT_KEY_BEFORE_FIRST;
    return snapshot_thread_create(&self->thread, own, self->send, &self->writer.buffers,
                                  &callers->event_loop.waiter, error);
}

wsync_status snapshots_begin(snapshots *self, const send_terms *terms, wsync_error *error) {
    if (!self->are_active) {
        TRY(self->thread == NULL ? create_thread(self, error) : WSYNC_OK);
        TRY(snapshot_thread_resume(self->thread, error));
        self->callers.gpu = self->own->gpu;
        self->are_active = true;
    }
    const wsync_publish_options *options = &terms->options;
    self->last_key = schedule_next_key(self->last_key, options->version);
    self->written = (snapshot_job){
        .key = self->last_key,
        .revision = terms->revision,
        .consumers = options->consumers != 0 ? options->consumers : self->callers.values.consumers,
        .by_invitation = self->are_by_invitation,
        .failure = WSYNC_ERROR_INIT};
    return delivery_create(options->version, &self->own->event_loop.waiter.cancelled,
                           &self->written.delivery, error);
}

static wsync_status complete(snapshots *self, layout_change *change, wsync_error *error) {
    /* Here, since the snapshot thread has another current GPU. */
    TRY(route_table_claim_gpu(&self->callers, error));
    self->written.gpu = self->callers.gpu;
    /* Here too, so that the caller hears of it at once. One of several ranks has only a part of the
     * tensors, so theirs are checked after the exchange. */
    if (self->callers.values.world_size == 1 && !self->writer.is_described) {
        TRY(dtype_rules_check_full(self->rules, &self->writer.held, error));
    }
    TRY(snapshot_writer_finish(&self->writer, &change->list, error));
    if (change->list.id != 0) {
        snapshot_buffers_take_unused(&self->writer.buffers, &change->unused);
    }
    return WSYNC_OK;
}

wsync_status snapshots_finish(snapshots *self, wsync_delivery **delivery, wsync_error *error) {
    snapshot_job *written = &self->written;
    wsync_error *failure = &written->failure;
    layout_change change = {0};
    self->is_adding = false;
    if (failure->status == WSYNC_OK) {
        failure->status = complete(self, &change, failure);
    }
    written->is_told = failure->status != WSYNC_OK;
    if (written->is_told) {
        plan_runner_drain_after_failure(&self->writer.runner);
    } else if (delivery != NULL) {
        *delivery = delivery_share(written->delivery);
    }
    /* A failed job is submitted too if there are other ranks, which would wait for this version. */
    if (!written->is_told || self->callers.values.world_size > 1) {
        snapshot_thread_submit(self->thread, written, &change);
    } else {
        delivery_settle(written->delivery, failure, NULL, true);
    }
    return written->is_told ? error_copy(error, failure) : WSYNC_OK;
}

static wsync_status write_list(snapshots *self, const tensor_list *list, const send_terms *terms,
                               wsync_error *error) {
    TRY(snapshot_thread_claim_side(self->thread, &self->written.side, error));
    self->written.is_disjoint = list->is_disjoint;
    TRY(snapshot_writer_copy(&self->writer, self->written.side, list, terms->options.stream,
                             error));
    TRY(plan_runner_drain(&self->writer.runner, error));
    const read_check *check = &terms->read_check;
    return check->run != NULL ? check->run(check->context, error) : WSYNC_OK;
}

wsync_status snapshots_copy(snapshots *self, const tensor_list *list, const send_terms *terms,
                            const wsync_error *failure, wsync_delivery **delivery,
                            wsync_error *error) {
    wsync_error *noted = &self->written.failure;
    device_trace_begin("weightsync snapshot");
    noted->status = failure->status != WSYNC_OK ? error_copy(noted, failure)
                                                : write_list(self, list, terms, noted);
    wsync_status status = snapshots_finish(self, delivery, error);
    device_trace_end();
    return status;
}

wsync_status snapshots_start_adding(snapshots *self, wsync_error *error) {
    if (snapshot_thread_claim_side(self->thread, &self->written.side, &self->written.failure) !=
        WSYNC_OK) {
        return snapshots_finish(self, NULL, error);
    }
    snapshot_writer_begin(&self->writer);
    self->is_adding = true;
    return WSYNC_OK;
}

wsync_status snapshots_add(snapshots *self, const wsync_view *view, wsync_stream stream,
                           wsync_error *error) {
    wsync_error *failure = &self->written.failure;
    if (failure->status == WSYNC_OK) {
        failure->status =
            snapshot_writer_add(&self->writer, self->written.side, view, stream, failure);
    }
    return failure->status == WSYNC_OK ? WSYNC_OK : error_copy(error, failure);
}

void snapshots_abort(snapshots *self, const char *reason) {
    error_write(&self->written.failure, WSYNC_ERR_ABORTED, "%s", reason);
    (void)snapshots_finish(self, NULL, NULL);
}

wsync_status snapshots_stop(snapshots *self, stop_reason reason, wsync_error *error) {
    if (self->are_active) {
        TRY(snapshot_thread_stop(self->thread, reason, error));
        self->own->gpu = self->own->gpu != WSYNC_CPU ? self->own->gpu : self->callers.gpu;
        self->are_active = false;
    }
    return WSYNC_OK;
}

wsync_status snapshots_release(snapshots *self, wsync_error *error) {
    if (self->thread != NULL) {
        TRY(snapshots_stop(self, STOP_FOR_RELEASE, error));
        TRY(snapshot_thread_release(self->thread, error));
        snapshot_writer_release(&self->writer);
    }
    return WSYNC_OK;
}

void snapshots_end(snapshots *self) {
    if (self->thread != NULL) {
        snapshot_thread_end(self->thread);
    }
}

void snapshots_destroy(snapshots *self) {
    if (self->thread != NULL) {
        snapshot_thread_destroy(self->thread);
        snapshot_writer_release(&self->writer);
    }
    resources_destroy(&self->callers);
}

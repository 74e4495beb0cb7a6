#include "consumer/transfer/reader.h"

void reader_init(reader *self, input *from, bool fills_spare) {
    resources *own = from->resources;
    self->input = from;
    self->fills_spare = fills_spare;
    plan_runner_init(&self->runner, false, &own->values, &own->event_loop.waiter, own->pool);
    self->target = (target){.resources = own, .runner = &self->runner};
    self->transfer = (transfer){.state = {.input = from, .runner = &self->runner}};
}

void reader_free_memory(reader *self) {
    destinations_free_memory(&self->destinations);
    batches_free_memory(&self->batches);
    window_free_memory(&self->window);
    transfer_free_memory(&self->transfer);
    target_free_memory(&self->target);
    plan_runner_release(&self->runner);
}

void reader_destroy(reader *self) {
    reader_free_memory(self);
    transfer_destroy(&self->transfer);
    target_destroy(&self->target);
    held_tensors_destroy(&self->held);
}

/* ---- Checks ---- */

static wsync_status check_process(const reader *self, wsync_error *error) {
    return resources_is_inherited(self->input->resources)
               ? error_set(error, WSYNC_ERR_INVALID, "a consumer cannot be used after a fork")
               : WSYNC_OK;
}

wsync_status reader_check_idle(const reader *self, wsync_error *error) {
    TRY(check_process(self, error));
    return self->stage == UPDATE_READING
               ? error_set(error, WSYNC_ERR_INVALID,
                           "an update is being read; finish or abort it first")
               : WSYNC_OK;
}

wsync_status reader_check_open(reader *self, wsync_error *error) {
    wsync_status status = check_process(self, error);
    if (status == WSYNC_OK) {
        INPUT_LOCKED(self->input, status = consumer_machine_check(self->input->machine, error));
    }
    return status;
}

wsync_status reader_check(reader *self, wsync_error *error) {
    wsync_status status = reader_check_open(self, error);
    if (status == WSYNC_OK && self->stage == UPDATE_UNREAD) {
        INPUT_LOCKED(self->input,
                     status = consumer_machine_check_base(self->input->machine, error));
    }
    return status;
}

static wsync_status check_unread(reader *self, wsync_error *error) {
    TRY(reader_check(self, error));
    return self->stage == UPDATE_UNREAD
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_INVALID, "an update can be read only once");
}

static held_update as_held(reader *self) {
    return (held_update){&self->held, self->input, &self->target, self->applies, self->fills_spare};
}

/* A target that has only empty shards of what is selected rightly gets nothing. */
static bool wants_nothing(const target *into) {
    const manifest *bound = &into->binding.list.described;
    bool selects_any = false;
    for (size_t i = 0; i < bound->count; i++) {
        bool is_selected = target_selects(into, manifest_name(bound, i));
        if (is_selected && bound->entries[i].bytes > 0) {
            return false;
        }
        selects_any |= is_selected;
    }
    return selects_any || bound->bytes == 0;
}

/* Fails unless what the consumer takes of the update would leave it with a whole version. It needs
 * all the names, so for an update with no manifest it can only follow the writes. */
static wsync_status check_enough(reader *self, wsync_error *error) {
    const manifest *tensors = self->input->tensors;
    if (self->input->offer.partial) {
        held_update update = as_held(self);
        return held_tensors_check(&update, error);
    }
    TRY(self->applies ? WSYNC_OK : selection_check(&self->target.selection, tensors, error));
    if (tensors->bytes > 0 &&
        (!self->applies || self->target.binding.writes_any || wants_nothing(&self->target))) {
        return WSYNC_OK;
    }
    name_sample sent = {0};
    for (size_t i = 0; i < tensors->count; i++) {
        name_sample_add(&sent, manifest_name(tensors, i));
    }
    return error_set(error, WSYNC_ERR_MISMATCH,
                     "the update is full, but has no bytes that this consumer takes; compare its "
                     "names and its selection with what the producer sends: %s",
                     sent.count > 0 ? name_sample_text(&sent).text : "nothing");
}

/* ---- The start and the end of an update ---- */

static void end(reader *self, const wsync_error *failure) {
    self->stage = UPDATE_OVER;
    self->input->resources->event_loop.waiter.progress =
        (wsync_progress){.struct_size = sizeof(wsync_progress)};
    self->input->ops->end(self->input, failure);
}

wsync_status reader_conclude(reader *self, wsync_status status, wsync_error *error) {
    if (status == WSYNC_OK) {
        return WSYNC_OK;
    }
    input *from = self->input;
    self->failure.status = status;
    if (self->stage != UPDATE_OVER && !resources_is_inherited(from->resources)) {
        INPUT_LOCKED(from, from->ops->fail(from, &self->failure));
        if (from->is_touched) {
            binding_forget_digests(&self->target.binding);
            /* The caller may have queued reads of borrowed tensors. */
            plan_runner_follow_caller(&self->runner);
        }
        plan_runner_drain_after_failure(&self->runner);
        end(self, &self->failure);
    }
    return error_copy(error, &self->failure);
}

void reader_abort(reader *self, const char *reason) {
    if (self->stage != UPDATE_OVER) {
        (void)reader_conclude(self, error_set(&self->failure, WSYNC_ERR_ABORTED, "%s", reason),
                              NULL);
    }
}

wsync_status reader_poll(reader *self, int64_t longest, bool *is_offered, wsync_error *error) {
    *is_offered = self->stage == UPDATE_UNREAD && !self->is_begun &&
                  reader_check_open(self, NULL) == WSYNC_OK;
    if (*is_offered) {
        return WSYNC_OK;
    }
    reader_abort(self, "the consumer polled again before it had finished the update");
    TRY(reader_check_idle(self, error));
    bool is_taken = false;
    wsync_error cause = WSYNC_ERROR_INIT;
    cause.status = self->input->ops->poll(self->input, longest, &is_taken, &cause);
    if (!is_taken) {
        return cause.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &cause);
    }
    self->stage = UPDATE_UNREAD;
    self->is_begun = self->is_held = self->applies = self->owner_confirms = false;
    self->failure = cause;
    *is_offered = cause.status == WSYNC_OK;
    return reader_conclude(self, cause.status, error);
}

wsync_status reader_begin(reader *self, wsync_error *error) {
    TRY(reader_conclude(self, (self->is_held ? reader_check : check_unread)(self, &self->failure),
                        error));
    self->is_begun = true;
    INPUT_LOCKED(self->input, consumer_machine_touch(self->input->machine, clock_now()));
    input_show_state(self->input);
    return WSYNC_OK;
}

void reader_hold(reader *self, int64_t duration) {
    self->is_held = true;
    INPUT_LOCKED(self->input, consumer_machine_hold(self->input->machine, clock_now() + duration));
}

void reader_defer_commit(reader *self) {
    self->is_begun = true;
}

static wsync_status commit(reader *self, reader_hook install, wsync_error *error) {
    input *from = self->input;
    TRY(from->ops->commit(from, install.run != NULL, error));
    if (install.run != NULL) {
        error->status = install.run(install.context, error);
        if (error->status != WSYNC_OK || !self->owner_confirms) {
            INPUT_LOCKED(from, consumer_machine_confirm(from->machine,
                                                        error->status == WSYNC_OK ? NULL : error));
        }
        TRY(error->status);
    }
    end(self, NULL);
    return WSYNC_OK;
}

wsync_status reader_commit(reader *self, reader_hook install, wsync_error *error) {
    wsync_status status = reader_check_open(self, &self->failure);
    if (status == WSYNC_OK) {
        status = self->stage == UPDATE_READ
                     ? commit(self, install, &self->failure)
                     : error_set(&self->failure, WSYNC_ERR_INVALID,
                                 "the update was committed before it had been read to its end");
    }
    return reader_conclude(self, status, error);
}

/* ---- Reading ---- */

static wsync_status start(reader *self, output *into, wsync_error *error) {
    TRY(input_has_manifest(self->input) ? check_enough(self, error) : WSYNC_OK);
    self->stage = UPDATE_READING;
    return transfer_start(&self->transfer, into, error);
}

/* By these digests a partial update can later be applied to wherever the caller put the tensors. */
static void note_loaded_digests(const held_update *update, const read_state *state) {
    const want_list *wants = &state->wants;
    for (const want_use *use = wants->uses; use < wants->uses + wants->use_count; use++) {
        held_tensors_note_digest(update, use->tensor,
                                 state->runner->digests.sums[digest_of_want(state, use->want)]);
    }
}

/* The update has been read and checked: commits it, unless the caller is to. */
static wsync_status finish(reader *self, wsync_error *error) {
    input *from = self->input;
    const read_state *state = &self->transfer.state;
    held_update update = as_held(self);
    TRY(input_has_manifest(from) ? WSYNC_OK : check_enough(self, error));
    TRY(held_tensors_record(&update, error));
    if (!self->applies && state->has_digests && state->is_all_rings) {
        note_loaded_digests(&update, state);
    }
    self->stage = UPDATE_READ;
    TRY(from->ops->finish != NULL ? from->ops->finish(from, error) : WSYNC_OK);
    return self->is_begun || self->is_held ? WSYNC_OK : commit(self, (reader_hook){0}, error);
}

static wsync_status confirm_left_out(reader *self, wsync_stream stream, wsync_error *error) {
    held_update update = as_held(self);
    input_set_busy(self->input, true);
    wsync_status status = held_tensors_confirm(&update, stream, error);
    input_set_busy(self->input, false);
    return status;
}

static wsync_status apply(reader *self, wsync_stream stream, reader_hook queued,
                          wsync_error *error) {
    TRY(check_unread(self, error));
    self->applies = true;
    TRY(destinations_start(&self->destinations, &self->transfer.state, &self->target, stream,
                           error));
    TRY(self->input->offer.partial ? confirm_left_out(self, stream, error) : WSYNC_OK);
    TRY(start(self, &self->destinations.base, error));
    TRY(destinations_prepare(&self->destinations, error));
    bool has_paused = false;
    TRY(transfer_run(&self->transfer, &has_paused, error));
    TRY(queued.run != NULL ? queued.run(queued.context, error) : WSYNC_OK);
    TRY(transfer_finish(&self->transfer, error));
    TRY(input_confirm_verdict(self->input, destinations_finish(&self->destinations, error), error));
    return finish(self, error);
}

wsync_status reader_apply(reader *self, wsync_stream stream, reader_hook queued,
                          wsync_error *error) {
    device_trace_begin("weightsync apply");
    wsync_status status = reader_conclude(self, apply(self, stream, queued, &self->failure), error);
    device_trace_end();
    return status;
}

static wsync_status start_batches(reader *self, const wsync_load_options *options,
                                  wsync_error *error) {
    TRY(check_unread(self, error));
    TRY(batches_start(&self->batches, &self->transfer.state, &self->target, options, error));
    TRY(start(self, &self->batches.base, error));
    return batches_prepare(&self->batches, error);
}

static wsync_status next_batch(reader *self, const wsync_load_options *options,
                               const wsync_batch **batch, wsync_error *error) {
    *batch = NULL;
    if (self->stage == UPDATE_READING) {
        TRY(reader_check(self, error));
        TRY(batches_set_options(&self->batches, options, error));
    } else {
        TRY(start_batches(self, options, error));
    }
    bool has_batch = false;
    TRY(transfer_run(&self->transfer, &has_batch, error));
    if (has_batch) {
        TRY(plan_runner_drain(&self->runner, error));
        input_touch(self->input);
        TRY(input_keep_up(self->input, error));
        *batch = &self->batches.batch;
        return WSYNC_OK;
    }
    TRY(transfer_finish(&self->transfer, error));
    /* The version counts only once the caller's own copies of it have run. */
    plan_runner_follow_caller(&self->runner);
    TRY(plan_runner_drain(&self->runner, error));
    binding_forget_digests(&self->target.binding);
    return finish(self, error);
}

wsync_status reader_next_batch(reader *self, const wsync_load_options *options,
                               const wsync_batch **batch, wsync_error *error) {
    device_trace_begin("weightsync load");
    wsync_status status =
        reader_conclude(self, next_batch(self, options, batch, &self->failure), error);
    device_trace_end();
    return status;
}

/* Each tensor is put together first. */
static wsync_status read_bytes_of_batches(reader *self, window_sink sink, wsync_error *error) {
    const manifest *tensors = self->input->tensors;
    wsync_load_options options = WSYNC_LOAD_OPTIONS_INIT;
    options.cpu_only = true;
    for (;;) {
        const wsync_batch *batch = NULL;
        TRY(next_batch(self, &options, &batch, error));
        if (batch == NULL) {
            return WSYNC_OK;
        }
        for (const wsync_view *view = batch->views; view < batch->views + batch->count; view++) {
            uint32_t tensor = manifest_find(tensors, span_of_text(view->name));
            uint64_t bytes = tensors->entries[tensor].bytes;
            for (uint64_t at = 0; at < bytes; at += WINDOW_BYTES) {
                TRY(sink.write(sink.context, tensor, at, (const char *)view->data + at,
                               SMALLER(WINDOW_BYTES, bytes - at), error));
                TRY(input_keep_up(self->input, error));
            }
        }
    }
}

static wsync_status read_bytes(reader *self, window_sink sink, wsync_error *error) {
    TRY(check_unread(self, error));
    reader_defer_commit(self);
    if (!window_fits(self->input, &self->target)) {
        return read_bytes_of_batches(self, sink, error);
    }
    TRY(window_start(&self->window, &self->transfer.state, &self->target, sink, error));
    TRY(start(self, &self->window.base, error));
    bool has_paused = false;
    TRY(transfer_run(&self->transfer, &has_paused, error));
    TRY(transfer_finish(&self->transfer, error));
    return finish(self, error);
}

wsync_status reader_read_bytes(reader *self, window_sink sink, wsync_error *error) {
    return reader_conclude(self, read_bytes(self, sink, &self->failure), error);
}

#include "consumer/reading.h"

#include "common/tensor/name_sample.h"

static pump *pump_of(const wsync_update *update) {
    return &update->consumer->party.pump;
}

wsync_status reading_check(wsync_update *update, wsync_error *error) {
    if (party_is_inherited(&update->consumer->party)) {
        return error_set(error, WSYNC_ERR_INVALID, "a consumer cannot be used after a fork");
    }
    pump_lock(pump_of(update));
    wsync_status status = consumer_machine_check(&update->consumer->machine, error);
    pump_unlock(pump_of(update));
    return status;
}

wsync_status reading_check_unread(wsync_update *update, wsync_error *error) {
    TRY(reading_check(update, error));
    if (update->stage != UPDATE_UNREAD) {
        return error_set(error, WSYNC_ERR_INVALID, "an update can be read only once");
    }
    pump_lock(pump_of(update));
    wsync_status status = consumer_machine_check_base(&update->consumer->machine, error);
    pump_unlock(pump_of(update));
    return status;
}

wsync_status reading_open(wsync_update *update, route_needs needs, wsync_stream stream,
                          wsync_error *error) {
    wsync_consumer *self = update->consumer;
    update->stage = UPDATE_READING;
    TRY(party_claim_gpu(&self->party, WSYNC_HOST, stream, error));
    pump_set_eager(pump_of(update), true, self->party.gpu != WSYNC_HOST);
    TRY(route_set_choose(&self->routes, needs, update->tensors, error));
    update->route = &self->routes.open[self->routes.chosen];
    copy_pool_set_alone(self->party.pool, update->offer.has_gpu);
    digests_reset(&self->mover.digests);
    return mover_use(&self->mover, self->party.gpu, stream, error);
}

void reading_accept(wsync_update *update) {
    wsync_consumer *self = update->consumer;
    self->transport = transport_name(self->routes.chosen);
    pump_lock(pump_of(update));
    consumer_machine_accept(&self->machine, self->routes.chosen, update->route->generation,
                            self->routes.passed_over.message, clock_now());
    pump_unlock(pump_of(update));
}

/* With the lock held. */
static wsync_status ack_passed(wsync_update *update, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    consumer_machine *machine = &self->machine;
    int64_t now = machine->worked_at = clock_now();
    while (machine->phase == CONSUMER_READING && machine->acked < update->marked) {
        bool passed = false;
        TRY(mover_has_passed(&self->mover, machine->acked, &passed, error));
        if (!passed && now - update->marked_at > self->party.values.timeout) {
            return error_set(
                error, WSYNC_ERR_TIMEOUT, "%s did not finish the queued work within %g s",
                device_name(self->party.gpu).text, clock_seconds(self->party.values.timeout));
        }
        if (!passed) {
            break;
        }
        consumer_machine_ack(machine, now);
        update->marked_at = now;
    }
    return consumer_machine_check(machine, error);
}

static bool has_news(const wsync_update *update) {
    const consumer_machine *machine = &update->consumer->machine;
    return machine->announced > update->started || machine->done;
}

static bool is_all_acked(const wsync_update *update) {
    return update->consumer->machine.acked == update->marked;
}

/* With the lock held. */
static wsync_status ack_until(wsync_update *update, bool (*is_reached)(const wsync_update *update),
                              wsync_error *error) {
    TRY(pump_glance(pump_of(update), error));
    for (;;) {
        TRY(ack_passed(update, error));
        if (is_reached(update)) {
            return WSYNC_OK;
        }
        int64_t longest =
            is_all_acked(update) ? WAITER_INTERVAL : pump_gpu_pause(update->marked_at);
        TRY(pump_pause(pump_of(update), longest, error));
    }
}

/* With the lock held. *size is 0 at the end. */
static wsync_status take_chunk(wsync_update *update, uint64_t *size, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    consumer_machine *machine = &self->machine;
    TRY(ack_until(update, has_news, error));
    blob spare = self->encoded;
    self->encoded = machine->entries;
    machine->entries = spare;
    machine->entries.size = 0;
    if (machine->announced > update->started) {
        /* An empty chunk must not pass for the end. */
        *size = LARGER(machine->sizes[update->started % SETTINGS_MAX_SLOTS], 1);
        consumer_machine_touch(machine, clock_now());
        update->is_touched = true;
    }
    return WSYNC_OK;
}

wsync_status reading_next(wsync_update *update, stream_range *range, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    const manifest *tensors = update->tensors;
    pump_of(update)->waiter.progress =
        (wsync_progress){sizeof(wsync_progress), true, SMALLER(update->position, tensors->bytes),
                         update->offer.manifest != 0 ? tensors->bytes : 0};
    uint64_t size = 0;
    pump_lock(pump_of(update));
    wsync_status status = take_chunk(update, &size, error);
    pump_unlock(pump_of(update));
    TRY(status);
    if (update->offer.manifest == 0) {
        TRY(message_decode_entries(&self->streamed, blob_span(&self->encoded), error));
    }
    TRY(digests_extend(&self->mover.digests, update->has_digests ? 2 * tensors->count : 0, error));
    bool follows_short_chunk = update->position != update->started * update->route->chunk_bytes;
    if (size != SMALLER(update->route->chunk_bytes, tensors->stream_bytes - update->position) ||
        (size > 0 && follows_short_chunk)) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "the producer's chunks do not fit its tensors");
    }
    *range = (stream_range){update->position, update->position + size};
    update->position += size;
    update->started += size > 0;
    return WSYNC_OK;
}

wsync_status reading_mark(wsync_update *update, wsync_error *error) {
    mover *unpacker = &update->consumer->mover;
    /* Now, rather than at the end, so that one wait for the GPU covers both. */
    if (update->offer.manifest != 0 && update->position == update->tensors->stream_bytes) {
        TRY(mover_fetch_digests(unpacker, error));
    }
    /* Only this thread changes `acked`. */
    if (is_all_acked(update)) {
        update->marked_at = clock_now();
    }
    return mover_mark(unpacker, update->marked++, error);
}

wsync_status reading_tend(wsync_update *update, wsync_error *error) {
    pump_lock(pump_of(update));
    wsync_status status = ack_passed(update, error);
    pump_unlock(pump_of(update));
    return status == WSYNC_OK ? waiter_check(&pump_of(update)->waiter, clock_now(), error) : status;
}

wsync_status reading_drain(wsync_update *update, wsync_error *error) {
    mover *unpacker = &update->consumer->mover;
    bool is_all_marked = update->marked > 0 && unpacker->digests.gpu_count == 0;
    TRY(mover_fetch_digests(unpacker, error));
    pump_lock(pump_of(update));
    wsync_status status = ack_until(update, is_all_acked, error);
    pump_unlock(pump_of(update));
    TRY(status);
    if (is_all_marked) {
        mover_assume_drained(unpacker);
    }
    return mover_drain(unpacker, error);
}

plan_copy reading_copy_of(const wsync_update *update, uint32_t tensor, wsync_device device) {
    const manifest_entry *entry = &update->tensors->entries[tensor];
    const wsync_view *sources = update->route->sources;
    plan_side source =
        sources != NULL ? plan_side_of_view(&sources[tensor]) : plan_side_of_stream(entry);
    /* Over cuda-direct, a tensor that the producer narrows is as it sends it only after the cast.
     */
    uint32_t digest = update->has_digests ? digest_as_received(tensor) : COPY_NO_DIGEST;
    return (plan_copy){.tensors = update->tensors,
                       .tensor = tensor,
                       .device = device,
                       .source = source,
                       .target = source,
                       .source_digest = COPY_NO_DIGEST,
                       .target_digest = digest};
}

wsync_status reading_check_digests(wsync_update *update,
                                   bool (*was_read)(const wsync_update *update, uint32_t tensor),
                                   wsync_error *error) {
    const wsync_consumer *self = update->consumer;
    const manifest *tensors = update->tensors;
    /* Nothing changes these between `done` and the next poll. */
    const blob *sent = &self->machine.digests;
    if (sent->size == 0 || !update->has_digests) {
        return WSYNC_OK;
    }
    if (sent->size != tensors->count * sizeof(uint64_t)) {
        return error_set(error, WSYNC_ERR_PROTOCOL,
                         "the producer's digests do not fit its tensors");
    }
    name_sample damaged = {0};
    for (uint32_t tensor = 0; tensor < tensors->count; tensor++) {
        uint64_t expected = 0;
        memcpy(&expected, sent->data + tensors->entries[tensor].holder * sizeof(expected),
               sizeof(expected));
        if (self->mover.digests.sums[digest_as_received(tensor)] != expected &&
            was_read(update, tensor)) {
            name_sample_add(&damaged, manifest_name(tensors, tensor));
        }
    }
    if (damaged.count > 0) {
        return error_set(error, WSYNC_ERR_CORRUPT,
                         "the bytes received over %s differ from those "
                         "sent for %s",
                         self->transport, name_sample_text(&damaged).text);
    }
    return WSYNC_OK;
}

/* With the lock held. */
static wsync_status await_grant(wsync_update *update, bool confirms_later, wsync_error *error) {
    consumer_machine *machine = &update->consumer->machine;
    TRY(consumer_machine_check(machine, error));
    consumer_machine_prepare(machine, confirms_later, clock_now());
    wsync_status status = WSYNC_OK;
    while (status == WSYNC_OK && machine->phase == CONSUMER_PREPARED) {
        status = pump_pause(pump_of(update), WAITER_INTERVAL, error);
    }
    if (status != WSYNC_OK) {
        /* Before the lock is let go, or the grant might still come. */
        consumer_machine_fail(machine, error);
    }
    return machine->outcome.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &machine->outcome);
}

static void end(wsync_update *update) {
    update->stage = UPDATE_OVER;
    pump_set_eager(pump_of(update), false, false);
    pump_of(update)->waiter.progress = (wsync_progress){.struct_size = sizeof(wsync_progress)};
}

wsync_status reading_commit(wsync_update *update,
                            wsync_status (*install)(void *context, wsync_error *error),
                            void *context, wsync_error *error) {
    pump_lock(pump_of(update));
    wsync_status status = await_grant(update, install != NULL, error);
    pump_unlock(pump_of(update));
    if (status == WSYNC_OK && install != NULL) {
        status = error->status = install(context, error);
        pump_lock(pump_of(update));
        consumer_machine_confirm(&update->consumer->machine, status == WSYNC_OK ? NULL : error);
        pump_unlock(pump_of(update));
    }
    if (status == WSYNC_OK) {
        end(update);
    }
    return status;
}

wsync_status reading_finish(wsync_update *update, wsync_error *error) {
    update->stage = UPDATE_READ;
    route_set_let_go(&update->consumer->routes);
    return update->is_begun ? WSYNC_OK : reading_commit(update, NULL, NULL, error);
}

wsync_status reading_conclude(wsync_update *update, wsync_status status, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    if (status == WSYNC_OK) {
        return WSYNC_OK;
    }
    update->failure.status = status;
    if (update->stage != UPDATE_OVER && !party_is_inherited(&self->party)) {
        pump_lock(pump_of(update));
        consumer_machine_fail(&self->machine, &update->failure);
        pump_unlock(pump_of(update));
        if (update->is_touched) {
            binding_forget_digests(&self->binding);
            /* The caller may have queued reads of borrowed tensors. */
            mover_follow_caller(&self->mover);
        }
        mover_settle(&self->mover);
        route_set_let_go(&self->routes);
        end(update);
    }
    return error_copy(error, &update->failure);
}

#include "consumer/transfer/reading.h"

#include "consumer/atomic/atomic.h"

static event_loop *event_loop_of(const wsync_update *update) {
    return &update->consumer->resources.event_loop;
}

wsync_status reading_check(wsync_update *update, wsync_error *error) {
    if (resources_is_inherited(&update->consumer->resources)) {
        return error_set(error, WSYNC_ERR_INVALID, "a consumer cannot be used after a fork");
    }
    event_loop_lock(event_loop_of(update));
    wsync_status status = consumer_machine_check(update->consumer->machine, error);
    event_loop_unlock(event_loop_of(update));
    return status;
}

wsync_status reading_check_unread(wsync_update *update, wsync_error *error) {
    TRY(reading_check(update, error));
    if (update->stage != UPDATE_UNREAD) {
        return error_set(error, WSYNC_ERR_INVALID, "an update can be read only once");
    }
    event_loop_lock(event_loop_of(update));
    wsync_status status = consumer_machine_check_base(update->consumer->machine, error);
    event_loop_unlock(event_loop_of(update));
    return status;
}

wsync_status reading_check_in_place(const wsync_update *update, const char *call,
                                    wsync_error *error) {
    if (update->consumer->atomic != NULL) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "%s needs the producer, which has finished with a version that is in the "
                         "spare copy; use apply = in-place",
                         call);
    }
    return WSYNC_OK;
}

bool reading_selects_bytes(const wsync_update *update, uint32_t tensor) {
    const manifest_entry *entries = update->tensors->entries;
    uint32_t name = entries[tensor].holder == tensor ? tensor : NO_TENSOR;
    while (name != NO_TENSOR && !reading_selects(update, name)) {
        name = entries[name].next_tied;
    }
    return name != NO_TENSOR;
}

uint64_t reading_selected_bytes(const wsync_update *update) {
    uint64_t bytes = 0;
    for (uint32_t tensor = 0; tensor < update->tensors->count; tensor++) {
        bytes += reading_selects_bytes(update, tensor) ? update->tensors->entries[tensor].bytes : 0;
    }
    return bytes;
}

/* A target that has only empty shards of what is selected rightly gets nothing. */
static bool wants_nothing(const wsync_consumer *self) {
    const manifest *destinations = &self->binding.list.described;
    bool selects_any = false;
    for (size_t i = 0; i < destinations->count; i++) {
        bool is_selected = selection_takes(&self->selection, manifest_name(destinations, i));
        if (is_selected && destinations->entries[i].bytes > 0) {
            return false;
        }
        selects_any |= is_selected;
    }
    return selects_any || destinations->bytes == 0;
}

wsync_status reading_check_enough(wsync_update *update, wsync_error *error) {
    const wsync_consumer *self = update->consumer;
    if (update->offer.partial) {
        return held_tensors_check(update, error);
    }
    if (update->tensors->bytes > 0 &&
        (!update->applies || self->binding.writes_any || wants_nothing(self))) {
        return WSYNC_OK;
    }
    name_sample sent = {0};
    for (size_t i = 0; i < update->tensors->count; i++) {
        name_sample_add(&sent, manifest_name(update->tensors, i));
    }
    return error_set(error, WSYNC_ERR_MISMATCH,
                     "the update is full, but has no bytes that this consumer takes; compare its "
                     "names and its selection with what the producer sends: %s",
                     sent.count > 0 ? name_sample_text(&sent).text : "nothing");
}

wsync_status reading_begin(wsync_update *update, wsync_stream stream, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    update->stage = UPDATE_READING;
    TRY(resources_claim_gpu(&self->resources, WSYNC_CPU, stream, error));
    event_loop_set_eager(event_loop_of(update), true, self->resources.gpu != WSYNC_CPU);
    copy_pool_set_alone(self->resources.pool, update->offer.has_gpu || update->offer.delta);
    digests_reset(&self->plan_runner.digests);
    return WSYNC_OK;
}

wsync_status reading_choose(wsync_update *update, connection *from, route_needs needs,
                            const manifest *tensors, wsync_stream stream, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    TRY(route_set_choose(&from->routes, needs, tensors, error));
    from->at =
        (connection_progress){.route = &from->routes.open[from->routes.chosen], .stream = tensors};
    self->transport = transport_name(update->lead->routes.chosen);
    update->has_digests |= transport_ops_of(from->routes.chosen)->needs_digests;
    TRY(plan_runner_use(&self->plan_runner, self->resources.gpu, stream, error));
    return patching_claim(update, from, stream, error);
}

wsync_status reading_open(wsync_update *update, route_needs needs, wsync_stream stream,
                          wsync_error *error) {
    TRY(reading_begin(update, stream, error));
    return reading_choose(update, update->lead, needs, update->tensors, stream, error);
}

wsync_status reading_accept(wsync_update *update, uint64_t bytes, wsync_error *error) {
    return connection_accept(update->lead, bytes, (span){0}, error);
}

/* With the lock held. *queued_at is when a GPU last finished a chunk, or 0 if it has none left. */
static wsync_status tend_connections(wsync_update *update, int64_t *queued_at, wsync_error *error) {
    const connection_set *all = &update->consumer->connections;
    int64_t now = clock_now();
    *queued_at = 0;
    for (size_t i = 0; i < all->count; i++) {
        connection *next = all->connections[i];
        TRY(connection_tend(next, now, error));
        *queued_at =
            connection_is_all_acked(next) ? *queued_at : LARGER(*queued_at, next->at.marked_at);
    }
    return WSYNC_OK;
}

static bool find_news(wsync_update *update, connection **from) {
    const connection_set *all = &update->consumer->connections;
    if (*from != NULL) {
        return connection_has_news(*from);
    }
    for (size_t i = 0; *from == NULL && i < all->count; i++) {
        connection *next = all->connections[update->turn++ % all->count];
        *from = !next->at.is_ended && connection_has_news(next) ? next : NULL;
    }
    return *from != NULL;
}

/* With the lock held: until there is news, or with no `from` until everything is acked. */
static wsync_status ack_until(wsync_update *update, connection **from, wsync_error *error) {
    TRY(event_loop_poll(event_loop_of(update), error));
    for (;;) {
        int64_t queued_at = 0;
        TRY(tend_connections(update, &queued_at, error));
        if (from != NULL ? find_news(update, from) : queued_at == 0) {
            return WSYNC_OK;
        }
        TRY(event_loop_wait(event_loop_of(update),
                            queued_at == 0 ? WAITER_INTERVAL : event_loop_gpu_wait(queued_at),
                            error));
    }
}

/* With the lock held. *size is 0 at the end. */
static wsync_status take_chunk(wsync_update *update, connection **from, uint64_t *size,
                               wsync_error *error) {
    wsync_consumer *self = update->consumer;
    TRY(ack_until(update, from, error));
    consumer_machine *machine = &(*from)->machine;
    blob spare = self->encoded;
    self->encoded = machine->entries;
    machine->entries = spare;
    machine->entries.size = 0;
    if ((*from)->at.ready > (*from)->at.started) {
        /* An empty chunk must not pass for the end. */
        *size = LARGER(machine->sizes[(*from)->at.started % SETTINGS_MAX_SLOTS], 1);
        consumer_machine_touch(self->machine, clock_now());
        update->is_touched = true;
    }
    return WSYNC_OK;
}

wsync_status reading_next(wsync_update *update, connection **from, byte_range *range,
                          wsync_error *error) {
    wsync_consumer *self = update->consumer;
    uint64_t total = update->is_assembled ? self->assembly.bytes : update->tensors->bytes;
    event_loop_of(update)->waiter.progress =
        (wsync_progress){sizeof(wsync_progress), true, SMALLER(update->received, total),
                         update->offer.manifest != 0 ? total : 0};
    uint64_t size = 0;
    event_loop_lock(event_loop_of(update));
    wsync_status status = take_chunk(update, from, &size, error);
    event_loop_unlock(event_loop_of(update));
    TRY(status);
    if (update->offer.manifest == 0) {
        TRY(message_decode_entries(&self->streamed, blob_span(&self->encoded), error));
    }
    size_t received = update->is_assembled ? self->assembly.count : update->tensors->count;
    TRY(digests_extend(&self->plan_runner.digests,
                       update->has_digests ? update->digest_base + received : 0, error));
    update->received += size;
    status = connection_start_chunk(*from, size, range, error);
    /* A receiver lets go of what has arrived as soon as the update fails. */
    TRY(status != WSYNC_OK ? reading_check(update, error) : WSYNC_OK);
    return status;
}

/* Whether the chunk of `from` that is about to be marked is the update's last. */
static bool is_last_chunk(const wsync_update *update, const connection *from) {
    const connection_set *all = &update->consumer->connections;
    bool is_last = update->offer.manifest != 0;
    for (size_t i = 0; is_last && i < all->count; i++) {
        const connection_progress *at = &all->connections[i]->at;
        is_last = at->position == at->stream->payload_bytes &&
                  (all->connections[i] == from || at->marked == at->started);
    }
    return is_last;
}

wsync_status reading_mark(wsync_update *update, connection *from, wsync_error *error) {
    plan_runner *unpacker = &update->consumer->plan_runner;
    /* Now, rather than at the end, so that one wait for the GPU covers both. */
    if (is_last_chunk(update, from)) {
        TRY(plan_runner_fetch_digests(unpacker, error));
    }
    /* Only this thread changes `acked`. */
    if (connection_is_all_acked(from)) {
        from->at.marked_at = clock_now();
    }
    return plan_runner_record_fence(unpacker, &from->marks, from->at.marked++, error);
}

void reading_touch(wsync_update *update) {
    event_loop_lock(event_loop_of(update));
    consumer_machine_touch(update->consumer->machine, clock_now());
    event_loop_unlock(event_loop_of(update));
    update->is_touched = true;
}

wsync_status reading_tend(wsync_update *update, wsync_error *error) {
    int64_t queued_at = 0;
    event_loop_lock(event_loop_of(update));
    wsync_status status =
        update->consumer->atomic == NULL ? tend_connections(update, &queued_at, error) : WSYNC_OK;
    event_loop_unlock(event_loop_of(update));
    return status == WSYNC_OK ? waiter_check(&event_loop_of(update)->waiter, clock_now(), error)
                              : status;
}

wsync_status reading_note_queued(const wsync_update *update, wsync_error *error) {
    return update->hook.run != NULL ? update->hook.run(update->hook.context, error) : WSYNC_OK;
}

wsync_status reading_drain(wsync_update *update, wsync_error *error) {
    plan_runner *unpacker = &update->consumer->plan_runner;
    bool is_all_marked = update->received > 0 && unpacker->digests.gpu_count == 0;
    TRY(plan_runner_fetch_digests(unpacker, error));
    TRY(reading_note_queued(update, error));
    event_loop_lock(event_loop_of(update));
    wsync_status status = ack_until(update, NULL, error);
    event_loop_unlock(event_loop_of(update));
    TRY(status);
    if (is_all_marked) {
        plan_runner_assume_drained(unpacker);
    }
    return plan_runner_drain(unpacker, error);
}

plan_copy reading_copy_of(const wsync_update *update, uint32_t tensor, wsync_device device) {
    const manifest_entry *entry = &update->tensors->entries[tensor];
    const route *over = update->lead->at.route;
    plan_side source =
        over->mapping != NULL
            ? over->transport->mapping->locate(over->mapping, update->tensors, tensor)
            : plan_side_of_payload(entry);
    /* Over cuda-direct, a tensor that the producer narrows is as it sends it only after the
     * cast. */
    uint32_t digest = update->has_digests ? digest_as_received(update, tensor) : COPY_NO_DIGEST;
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
    const blob *sent = &self->machine->digests;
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
        if (self->plan_runner.digests.sums[digest_as_received(update, tensor)] != expected &&
            was_read(update, tensor)) {
            name_sample_add(&damaged, manifest_name(tensors, tensor));
        }
    }
    return reading_blame(update, &damaged, error);
}

wsync_status reading_blame(const wsync_update *update, const name_sample *damaged,
                           wsync_error *error) {
    if (damaged->count > 0) {
        return error_set(error, WSYNC_ERR_CORRUPT,
                         "the bytes received over %s differ from those sent for %s",
                         update->consumer->transport, name_sample_text(damaged).text);
    }
    return WSYNC_OK;
}

/* With the lock held. */
static wsync_status await_grant(wsync_update *update, bool confirms_later, wsync_error *error) {
    consumer_machine *machine = update->consumer->machine;
    TRY(consumer_machine_check(machine, error));
    consumer_machine_prepare(machine, confirms_later, clock_now());
    wsync_status status = WSYNC_OK;
    while (status == WSYNC_OK && machine->phase == CONSUMER_PREPARED) {
        status = event_loop_wait(event_loop_of(update), WAITER_INTERVAL, error);
    }
    if (status != WSYNC_OK) {
        /* Before the lock is let go, or the grant might still come. */
        consumer_machine_fail(machine, error);
    }
    return machine->outcome.status == WSYNC_OK ? WSYNC_OK : error_copy(error, &machine->outcome);
}

static void end(wsync_update *update) {
    update->stage = UPDATE_OVER;
    event_loop_set_eager(event_loop_of(update), false, false);
    event_loop_of(update)->waiter.progress =
        (wsync_progress){.struct_size = sizeof(wsync_progress)};
    if (update->consumer->atomic != NULL) {
        atomic_end(update);
    }
}

wsync_status reading_commit(wsync_update *update,
                            wsync_status (*install)(void *context, wsync_error *error),
                            void *context, wsync_error *error) {
    wsync_status status = WSYNC_OK;
    if (update->consumer->atomic != NULL) {
        status = atomic_commit(update, error);
    } else {
        event_loop_lock(event_loop_of(update));
        status = await_grant(update, install != NULL, error);
        event_loop_unlock(event_loop_of(update));
    }
    if (status == WSYNC_OK && install != NULL) {
        status = error->status = install(context, error);
        event_loop_lock(event_loop_of(update));
        consumer_machine_confirm(update->consumer->machine, status == WSYNC_OK ? NULL : error);
        event_loop_unlock(event_loop_of(update));
    }
    if (status == WSYNC_OK) {
        end(update);
    }
    return status;
}

static void let_go(const connection_set *all) {
    for (size_t i = 0; i < all->count; i++) {
        connection_let_go(all->connections[i]);
    }
}

wsync_status reading_finish(wsync_update *update, wsync_error *error) {
    TRY(update->offer.manifest == 0 ? reading_check_enough(update, error) : WSYNC_OK);
    TRY(held_tensors_record(update, error));
    update->stage = UPDATE_READ;
    let_go(&update->consumer->connections);
    TRY(connection_set_commit_followers(&update->consumer->connections, error));
    return update->is_begun || update->is_held ? WSYNC_OK
                                               : reading_commit(update, NULL, NULL, error);
}

wsync_status reading_conclude(wsync_update *update, wsync_status status, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    if (status == WSYNC_OK) {
        return WSYNC_OK;
    }
    update->failure.status = status;
    if (update->stage != UPDATE_OVER && !resources_is_inherited(&self->resources)) {
        event_loop_lock(event_loop_of(update));
        connection_set_fail(&self->connections, &update->failure);
        event_loop_unlock(event_loop_of(update));
        if (update->is_touched) {
            binding_forget_digests(&self->binding);
            /* The caller may have queued reads of borrowed tensors. */
            plan_runner_follow_caller(&self->plan_runner);
        }
        plan_runner_drain_after_failure(&self->plan_runner);
        let_go(&self->connections);
        end(update);
    }
    return error_copy(error, &update->failure);
}

/* Reading an update into the bound destinations. */
#include "consumer/reading.h"

static matching matching_of(const wsync_update *update) {
    const wsync_consumer *self = update->consumer;
    return (matching){update->tensors, &self->selection, update->offer.partial,
                      self->party.values.cast};
}

static bool is_cast(const wsync_update *update, uint32_t tensor) {
    const binding *bound = &update->consumer->binding;
    return bound->list.views[bound->assignments[tensor].destination].dtype !=
           update->tensors->entries[tensor].dtype;
}

static wsync_status plan_tensor(void *context, uint32_t tensor, stream_range range,
                                wsync_error *error) {
    const wsync_update *update = context;
    wsync_consumer *self = update->consumer;
    assignment assigned = self->binding.assignments[tensor];
    if (assigned.destination == NO_TENSOR) {
        return WSYNC_OK;
    }
    const wsync_view *destination = &self->binding.list.views[assigned.destination];
    plan_copy copy = reading_copy_of(update, tensor, destination->device);
    copy.target = plan_side_of_view(destination);
    copy.store = assigned.stores;
    if (update->has_digests && is_cast(update, tensor)) {
        bool has_ring = update->route->sources == NULL;
        copy.source_digest = has_ring ? digest_as_received(tensor) : COPY_NO_DIGEST;
        copy.target_digest = digest_as_cast(tensor);
    }
    plan *built = update->offer.manifest != 0 ? &self->apply_plan.plan : &self->mover.once;
    return plan_add(built, &copy, range, error);
}

static bool differ(const apply_basis *a, const apply_basis *b) {
    return memcmp(a, b, sizeof(*a)) != 0;
}

static wsync_status match_ahead(wsync_update *update, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    apply_basis basis = {self->listings, self->wishes, update->offer.partial, 0, 0, 0};
    if (update->offer.manifest != 0 && !differ(&basis, &self->matched)) {
        return WSYNC_OK;
    }
    self->matched = (apply_basis){0};
    binding_start(&self->binding);
    if (update->offer.manifest != 0) {
        matching by = matching_of(update);
        TRY(binding_match(&self->binding, &by, true, error));
        self->matched = basis;
    }
    return WSYNC_OK;
}

static wsync_status plan_ahead(wsync_update *update, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    apply_basis basis = self->matched;
    basis.partial = 0;
    basis.transport = (uint64_t)self->routes.chosen;
    basis.chunk_bytes = update->route->chunk_bytes;
    basis.direct_opening = update->route->sources != NULL ? self->routes.openings : 0;
    if (update->offer.manifest == 0 ||
        (self->apply_plan.is_built && !differ(&basis, &self->planned))) {
        return WSYNC_OK;
    }
    self->planned = basis;
    device_trace_begin("weightsync plan");
    wsync_status status = mover_keep(&self->mover, &self->apply_plan, update->route,
                                     update->tensors, plan_tensor, update, error);
    device_trace_end();
    return status;
}

static wsync_status prepare(wsync_update *update, wsync_stream stream, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    const binding *bound = &self->binding;
    TRY(reading_check_unread(update, error));
    if (bound->list.views == NULL) {
        return error_set(error, WSYNC_ERR_INVALID, "no destinations are bound");
    }
    TRY(party_claim_gpu(&self->party, bound->list.gpu, NULL, error));
    TRY(match_ahead(update, error));
    route_needs needs = {
        .against_direct = bound->has_host_tensors ? "some destinations are in host memory" : NULL,
        .against_casts = bound->casts ? "both sides convert dtypes" : NULL};
    TRY(reading_open(update, needs, stream, error));
    const settings *values = &self->party.values;
    update->has_digests = values->digest || values->verify ||
                          (update->offer.manifest != 0 ? bound->compares : bound->list.has_ties);
    TRY(plan_ahead(update, error));
    if (bound->has_host_tensors && stream != NULL) {
        TRY(mover_await_caller(&self->mover, self->party.gpu, stream, error));
    }
    return WSYNC_OK;
}

static wsync_status unpack(wsync_update *update, stream_range range, size_t *cursor,
                           wsync_error *error) {
    wsync_consumer *self = update->consumer;
    uint64_t chunk = update->started - 1;
    if (update->offer.manifest != 0) {
        return mover_replay(&self->mover, &self->apply_plan, update->route, chunk, error);
    }
    (void)mover_start_once(&self->mover, update->route);
    TRY(plan_visit(update->tensors, cursor, range, plan_tensor, update, error));
    return mover_run_once(&self->mover, update->route, chunk, error);
}

static wsync_status unpack_all(wsync_update *update, wsync_error *error) {
    matching by = matching_of(update);
    size_t cursor = 0;
    for (;;) {
        stream_range range;
        TRY(reading_next(update, &range, error));
        bool is_end = range.begin == range.end;
        if (update->offer.manifest == 0) {
            TRY(binding_match(&update->consumer->binding, &by, is_end, error));
        }
        if (is_end) {
            return reading_drain(update, error);
        }
        device_trace_begin("weightsync unpack");
        wsync_status status = unpack(update, range, &cursor, error);
        device_trace_end();
        TRY(status);
        TRY(reading_mark(update, error));
    }
}

static bool was_read(const wsync_update *update, uint32_t tensor) {
    return update->consumer->binding.assignments[tensor].destination != NO_TENSOR;
}

/* Notes what each destination now holds, and checks that tied ones were sent the same values. */
static wsync_status record_digests(wsync_update *update, wsync_error *error) {
    binding *bound = &update->consumer->binding;
    if (!update->has_digests) {
        binding_forget_digests(bound);
        return WSYNC_OK;
    }
    const uint64_t *sums = update->consumer->mover.digests.sums;
    for (uint32_t tensor = 0; tensor < update->tensors->count; tensor++) {
        assignment assigned = bound->assignments[tensor];
        if (assigned.destination == NO_TENSOR) {
            continue;
        }
        occupancy *memory = binding_occupancy(bound, assigned.destination);
        uint64_t digest =
            sums[is_cast(update, tensor) ? digest_as_cast(tensor) : digest_as_received(tensor)];
        if (!assigned.stores && digest != memory->digest) {
            return error_set(error, WSYNC_ERR_MISMATCH,
                             "%.300s and %.300s share their memory in the consumer, but the "
                             "producer sends different values for them",
                             manifest_name(update->tensors, memory->writer),
                             manifest_name(update->tensors, tensor));
        }
        memory->digest = digest;
        memory->has_digest = true;
    }
    return WSYNC_OK;
}

static wsync_status apply(wsync_update *update, wsync_stream stream, wsync_error *error) {
    TRY(prepare(update, stream, error));
    reading_accept(update);
    TRY(unpack_all(update, error));
    TRY(reading_check_digests(update, was_read, error));
    TRY(record_digests(update, error));
    if (update->consumer->party.values.verify) {
        TRY(consumer_reread(update->consumer, stream, NULL, NULL, error));
    }
    return reading_finish(update, error);
}

wsync_status wsync_update_apply(wsync_update *update, wsync_stream stream, wsync_error *error) {
    device_trace_begin("weightsync apply");
    wsync_status status = reading_conclude(update, apply(update, stream, &update->failure), error);
    device_trace_end();
    return status;
}

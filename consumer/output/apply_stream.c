/* Writing the bound destinations from the producer's whole stream. */
#include "consumer/output/apply.h"

/* Whether one pass gives the digest both of what was received and of what the destination holds. */
static bool takes_all(const binding *bound, uint32_t destination) {
    const manifest_entry *entry = &bound->list.described.entries[destination];
    return !entry->is_shard && entry->next_part == NO_TENSOR &&
           bound->firsts[bound->assignments[destination].tensor] == destination;
}

static wsync_status plan_tensor(void *context, uint32_t tensor, byte_range range,
                                wsync_error *error) {
    const wsync_update *update = context;
    wsync_consumer *self = update->consumer;
    const binding *bound = &self->binding;
    plan *built = update->offer.manifest != 0 ? &self->apply_plan.plan : &self->plan_runner.once;
    bool is_checked = !update->has_digests || update->lead->at.route->mapping != NULL;
    for (uint32_t into = NO_TENSOR; (into = binding_next(bound, tensor, into)) != NO_TENSOR;) {
        const wsync_view *destination = &bound->list.views[into];
        plan_copy copy = reading_copy_of(update, tensor, destination->device);
        if (!is_checked && !takes_all(bound, into)) {
            TRY(plan_add(built, &copy, range, error));
            is_checked = true;
        }
        copy.target = plan_side_of_view(destination);
        copy.store = bound->assignments[into].stores;
        if (update->has_digests && (apply_casts(update, into) || !takes_all(bound, into))) {
            copy.source_digest = is_checked ? COPY_NO_DIGEST : copy.target_digest;
            copy.target_digest = digest_as_held(into);
        }
        TRY(plan_add(built, &copy, range, error));
    }
    return WSYNC_OK;
}

static wsync_status plan_ahead(wsync_update *update, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    apply_basis basis = self->matched;
    basis.partial = 0;
    basis.route = update->lead->routes.changes;
    if (update->offer.manifest == 0 ||
        (self->apply_plan.is_built && memcmp(&basis, &self->planned, sizeof(basis)) == 0)) {
        return WSYNC_OK;
    }
    self->planned = basis;
    device_trace_begin("weightsync plan");
    wsync_status status =
        plan_runner_keep(&self->plan_runner, &self->apply_plan, update->lead->at.route->ring,
                         update->tensors, plan_tensor, update, error);
    device_trace_end();
    return status;
}

static wsync_status unpack(wsync_update *update, byte_range range, size_t *cursor,
                           wsync_error *error) {
    wsync_consumer *self = update->consumer;
    chunk_ring *over = update->lead->at.route->ring;
    uint64_t chunk = update->lead->at.started - 1;
    if (connection_patch_bytes(update->lead) > 0) {
        return patching_apply(update, update->lead, range, error);
    }
    if (update->offer.manifest != 0) {
        return plan_runner_replay(&self->plan_runner, &self->apply_plan, over, chunk, error);
    }
    (void)plan_runner_start_once(&self->plan_runner, over);
    TRY(plan_visit(update->tensors, cursor, range, plan_tensor, update, error));
    return plan_runner_run_once(&self->plan_runner, over, chunk, error);
}

static wsync_status unpack_all(wsync_update *update, wsync_error *error) {
    matching by = apply_matching(update);
    size_t cursor = 0;
    for (;;) {
        byte_range range;
        TRY(reading_next(update, &update->lead, &range, error));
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
        TRY(reading_mark(update, update->lead, error));
    }
}

static bool was_read(const wsync_update *update, uint32_t tensor) {
    return binding_next(&update->consumer->binding, tensor, NO_TENSOR) != NO_TENSOR;
}

wsync_status apply_stream(wsync_update *update, route_needs needs, wsync_stream stream,
                          wsync_error *error) {
    const binding *bound = &update->consumer->binding;
    TRY(reading_open(update, needs, stream, error));
    TRY(plan_ahead(update, error));
    TRY(apply_await_caller(update, stream, error));
    TRY(reading_accept(update, update->tensors->bytes - bound->skipped_bytes, error));
    TRY(unpack_all(update, error));
    TRY(reading_check_digests(update, was_read, error));
    uint64_t *sums = update->consumer->plan_runner.digests.sums;
    for (uint32_t i = 0; update->has_digests && i < bound->list.described.count; i++) {
        uint32_t tensor = bound->assignments[i].tensor;
        if (tensor != NO_TENSOR && takes_all(bound, i) && !apply_casts(update, i)) {
            sums[digest_as_held(i)] = sums[digest_as_received(update, tensor)];
        }
    }
    return WSYNC_OK;
}

/* Reading an update into the bound destinations: the match before, and the digests after. */
#include "consumer/output/apply.h"

#include "consumer/atomic/atomic.h"
#include "consumer/transfer/assembly.h"

matching apply_matching(const wsync_update *update) {
    const wsync_consumer *self = update->consumer;
    return (matching){update->tensors, &self->selection, update->offer.partial,
                      self->resources.values.cast || (self->binding.flags & WSYNC_CAST) != 0};
}

bool apply_casts(const wsync_update *update, uint32_t destination) {
    const binding *bound = &update->consumer->binding;
    return bound->list.views[destination].dtype !=
           update->tensors->entries[bound->assignments[destination].tensor].dtype;
}

wsync_status apply_await_caller(wsync_update *update, wsync_stream stream, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    return self->binding.has_host_tensors && stream != NULL
               ? plan_runner_await_caller(&self->plan_runner, self->resources.gpu, stream, error)
               : WSYNC_OK;
}

static wsync_status match_ahead(wsync_update *update, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    apply_basis basis = {self->listings, self->binding_generation, update->offer.partial, 0};
    if (update->offer.manifest != 0 && memcmp(&basis, &self->matched, sizeof(basis)) == 0) {
        return WSYNC_OK;
    }
    self->matched = (apply_basis){0};
    binding_start(&self->binding);
    if (update->offer.manifest != 0) {
        matching by = apply_matching(update);
        TRY(binding_match(&self->binding, &by, true, error));
        self->matched = basis;
    }
    return WSYNC_OK;
}

/* Notes what each destination now holds, and checks that tied ones were sent the same values. */
static wsync_status record_digests(wsync_update *update, wsync_error *error) {
    binding *bound = &update->consumer->binding;
    if (!update->has_digests) {
        binding_forget_digests(bound);
        return WSYNC_OK;
    }
    const uint64_t *sums = update->consumer->plan_runner.digests.sums;
    for (uint32_t tensor = 0; tensor < update->tensors->count; tensor++) {
        for (uint32_t into = NO_TENSOR; (into = binding_next(bound, tensor, into)) != NO_TENSOR;) {
            destination_state *memory = binding_destination_state(bound, into);
            if (!bound->assignments[into].stores && sums[digest_as_held(into)] != memory->digest) {
                return error_set(
                    error, WSYNC_ERR_MISMATCH,
                    "%.300s and %.300s share their memory in the consumer, but the "
                    "producer sends different values for them; tie them on both sides or "
                    "on neither, as tie_word_embeddings does in a config.json",
                    manifest_name(update->tensors, memory->writer),
                    manifest_name(update->tensors, tensor));
            }
            memory->digest = sums[digest_as_held(into)];
            memory->has_digest = true;
        }
    }
    return WSYNC_OK;
}

/* Overlapping destinations that could not be judged beforehand are right if each holds its own. */
static wsync_status reread(wsync_update *update, wsync_stream stream, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    if (!self->resources.values.verify && !self->binding.writes_shared) {
        return WSYNC_OK;
    }
    wsync_status status = consumer_reread(self, stream, NULL, NULL, error);
    if (status == WSYNC_ERR_CORRUPT && self->binding.writes_shared) {
        error_add_context(error, "destinations overlap in memory, and were sent different values");
        return WSYNC_ERR_MISMATCH;
    }
    return status;
}

static wsync_status apply(wsync_update *update, wsync_stream stream, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    const binding *bound = &self->binding;
    const settings *values = &self->resources.values;
    TRY(reading_check_unread(update, error));
    if (bound->list.views == NULL) {
        return error_set(error, WSYNC_ERR_INVALID, "no destinations are bound");
    }
    TRY(resources_claim_gpu(&self->resources, bound->list.gpu, NULL, error));
    update->applies = true;
    TRY(match_ahead(update, error));
    TRY(update->offer.disjoint ? binding_check_overlaps(bound, update->tensors, error) : WSYNC_OK);
    TRY(update->offer.partial ? held_tensors_confirm(update, stream, error) : WSYNC_OK);
    TRY(update->offer.manifest != 0 ? reading_check_enough(update, error) : WSYNC_OK);
    route_needs needs = {
        .against_direct = bound->has_host_tensors ? "some destinations are in host memory" : NULL,
        .against_casts = bound->casts ? "both sides convert dtypes" : NULL};
    update->has_digests = values->digest || values->verify || update->offer.delta ||
                          bound->overlaps.is_shared != NULL ||
                          (update->offer.manifest != 0 ? bound->compares : bound->list.has_ties);
    update->digest_base = (uint32_t)bound->list.described.count;
    TRY(self->atomic != NULL ? atomic_apply(update, stream, error)
        : assembly_is_needed(update, bound->list.described.has_shards, bound->skipped_bytes > 0)
            ? apply_pieces(update, needs, stream, error)
            : apply_stream(update, needs, stream, error));
    TRY(record_digests(update, error));
    TRY(patching_record(update, error));
    TRY(reread(update, stream, error));
    return reading_finish(update, error);
}

wsync_status update_apply_with(wsync_update *update, wsync_stream stream, write_hook hook,
                               wsync_error *error) {
    device_trace_begin("weightsync apply");
    update->hook = hook;
    wsync_status status = reading_conclude(update, apply(update, stream, &update->failure), error);
    update->hook = (write_hook){0};
    device_trace_end();
    return status;
}

wsync_status wsync_update_apply(wsync_update *update, wsync_stream stream, wsync_error *error) {
    return update_apply_with(update, stream, (write_hook){0}, error);
}

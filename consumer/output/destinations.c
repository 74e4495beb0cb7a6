#include "consumer/output/destinations.h"

static wsync_status match(destinations *self, bool are_last, wsync_error *error) {
    const input *from = self->base.state->input;
    binding *bound = &self->target->binding;
    matching by = {from->tensors, &self->target->selection, from->offer.partial,
                   from->resources->values.cast || (bound->flags & WSYNC_CAST) != 0};
    return binding_match(bound, &by, are_last, error);
}

static wsync_status list_uses(output *base, want_list *wants, uint32_t first, bool are_last,
                              wsync_error *error) {
    destinations *self = (destinations *)base;
    const manifest *tensors = base->state->input->tensors;
    const binding *bound = &self->target->binding;
    TRY(input_has_manifest(base->state->input) ? WSYNC_OK : match(self, are_last, error));
    for (uint32_t tensor = first; tensor < tensors->count; tensor++) {
        for (uint32_t into = NO_TENSOR; (into = binding_next(bound, tensor, into)) != NO_TENSOR;) {
            TRY(want_list_add_use(wants, tensors, tensor, into,
                                  manifest_region(&bound->list.described, into), error));
        }
    }
    return WSYNC_OK;
}

/* Whether the use's destination gets the very bytes of its want, so that one digest is of both. */
static bool holds_as_received(const destinations *self, const want_use *use) {
    return use->takes_all && self->target->binding.list.views[use->destination].dtype ==
                                 self->base.state->input->tensors->entries[use->tensor].dtype;
}

static wsync_status place(output *base, plan_copy copy, uint32_t wanted, byte_range range,
                          plan *into, wsync_error *error) {
    const destinations *self = (const destinations *)base;
    const binding *bound = &self->target->binding;
    uint32_t received = copy.target_digest;
    FOR_USES(i, &base->state->wants, wanted) {
        const want_use *use = &base->state->wants.uses[i];
        const wsync_view *view = &bound->list.views[use->destination];
        copy.device = view->device;
        /* A shard of a tensor that comes whole can be checked only by a pass over all of it. */
        if (received != COPY_NO_DIGEST && !use->takes_all) {
            TRY(plan_add(into, &copy, range, error));
            received = COPY_NO_DIGEST;
        }
        copy.target = plan_side_of_view(view);
        copy.store = bound->assignments[use->destination].stores;
        if (received == COPY_NO_DIGEST || !holds_as_received(self, use)) {
            copy.source_digest = received;
            copy.target_digest = base->state->has_digests ? use->destination : COPY_NO_DIGEST;
        }
        TRY(plan_add(into, &copy, range, error));
        received = COPY_NO_DIGEST;
    }
    return WSYNC_OK;
}

static wsync_status ask_for_delta(void *context, const char *route_problem, const char **why_full,
                                  wsync_error *error) {
    destinations *self = context;
    return delta_request_decide(&self->delta_request, self->base.state->input, self->target,
                                self->base.needs.stream, route_problem, why_full, error);
}

static wsync_status apply_delta(output *base, size_t source, wsync_error *error) {
    destinations *self = (destinations *)base;
    return delta_writer_apply(&self->delta_writer, base->state, &self->target->binding, source,
                              error);
}

static const output_ops ops = {.list_uses = list_uses, .place = place, .apply_delta = apply_delta};

static wsync_status match_ahead(destinations *self, wsync_error *error) {
    const input *from = self->base.state->input;
    match_basis basis = {from->manifest_generation, self->target->generation, from->offer.partial};
    if (input_has_manifest(from) && memcmp(&basis, &self->matched, sizeof(basis)) == 0) {
        return WSYNC_OK;
    }
    self->matched.manifest = 0;
    binding_start(&self->target->binding);
    TRY(input_has_manifest(from) ? match(self, true, error) : WSYNC_OK);
    self->matched = basis;
    return WSYNC_OK;
}

wsync_status destinations_start(destinations *self, const read_state *state, target *into,
                                wsync_stream stream, wsync_error *error) {
    const input *from = state->input;
    const binding *bound = &into->binding;
    const settings *values = &from->resources->values;
    if (bound->list.views == NULL) {
        return error_set(error, WSYNC_ERR_INVALID, "no destinations are bound");
    }
    TRY(resources_claim_gpu(from->resources, bound->list.gpu, NULL, error));
    self->target = into;
    self->base = (output){.ops = &ops,
                          .state = state,
                          .generation = into->generation,
                          .own_digests = (uint32_t)bound->list.described.count};
    TRY(match_ahead(self, error));
    self->base.needs = (input_needs){
        .wants_shards = bound->list.described.has_shards,
        .skips_tensors = bound->skipped_bytes > 0,
        .against_mapping = bound->has_host_tensors ? "some destinations are in host memory" : NULL,
        .against_casts = bound->casts ? "both sides convert dtypes" : NULL,
        .destinations = bound->list.views,
        .stream = stream,
        .ask_for_delta = ask_for_delta,
        .context = self};
    /* Destinations that share memory are checked by their digests, whatever the settings say. */
    bool shares_memory = bound->overlaps.is_shared != NULL ||
                         (input_has_manifest(from) ? bound->compares : bound->list.has_ties);
    self->base.wants_digests =
        values->digest || values->verify || from->offer.delta || shares_memory;
    delta_request_start(&self->delta_request);
    return from->offer.disjoint ? binding_check_overlaps(bound, from->tensors, error) : WSYNC_OK;
}

wsync_status destinations_prepare(destinations *self, wsync_error *error) {
    TRY(delta_writer_start(&self->delta_writer, self->base.state->input->source_count, error));
    return target_await_caller(self->target, self->base.needs.stream, error);
}

static wsync_status record_digests(destinations *self, wsync_error *error) {
    const read_state *state = self->base.state;
    digests *sums = &state->runner->digests;
    for (uint32_t wanted = 0; state->has_rings && wanted < state->wants.count; wanted++) {
        uint32_t first = state->wants.links[wanted].first_use;
        if (first != NO_TENSOR && holds_as_received(self, &state->wants.uses[first])) {
            digests_add(sums, state->wants.uses[first].destination, digest_of_want(state, wanted));
        }
    }
    return binding_record_digests(&self->target->binding, state->input->tensors, sums->sums, error);
}

/* Destinations that overlap, and could not be judged beforehand, are right if each has its digest.
 */
static wsync_status reread(destinations *self, wsync_error *error) {
    bool writes_shared = self->target->binding.writes_shared;
    if (!self->target->resources->values.verify && !writes_shared) {
        return WSYNC_OK;
    }
    wsync_status status = target_verify(self->target, self->base.needs.stream, NULL, NULL, error);
    if (status == WSYNC_ERR_CORRUPT && writes_shared) {
        error_add_context(error, "destinations overlap in memory, and were sent different values");
        return WSYNC_ERR_MISMATCH;
    }
    return status;
}

wsync_status destinations_finish(destinations *self, wsync_error *error) {
    if (self->base.state->has_digests) {
        TRY(record_digests(self, error));
    } else {
        binding_forget_digests(&self->target->binding);
    }
    TRY(delta_request_record(&self->delta_request, self->base.state, self->target, error));
    return reread(self, error);
}

void destinations_free_memory(destinations *self) {
    delta_writer_free_memory(&self->delta_writer);
}

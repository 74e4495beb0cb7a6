#include "consumer/output/target.h"

#include "common/tensor/name_sample.h"

wsync_status target_bind(target *self, const wsync_view *views, size_t count, uint32_t flags,
                         wsync_error *error) {
    if ((flags & ~(uint32_t)(WSYNC_ALLOW_MISSING | WSYNC_ALLOW_UNEXPECTED | WSYNC_CAST)) != 0) {
        return error_set(error, WSYNC_ERR_INVALID, "unknown flags %#x", flags);
    }
    binding *bound = &self->binding;
    if (!view_list_equals(&bound->list, views, count)) {
        TRY(binding_replace(bound, views, count, error));
        kept_plan_forget(&self->reread_plan);
        self->generation++;
    }
    self->binds++;
    self->generation += binding_set_flags(bound, flags);
    return resources_claim_gpu(self->resources, bound->list.gpu, NULL, error);
}

static bool selects_the_same(const name_filter *selection, const char *const *patterns,
                             size_t count) {
    bool same = count == selection->patterns.count;
    for (size_t i = 0; same && i < count; i++) {
        same =
            patterns[i] != NULL && strcmp(patterns[i], manifest_name(&selection->patterns, i)) == 0;
    }
    return same;
}

wsync_status target_select(target *self, const char *const *patterns, size_t count,
                           wsync_error *error) {
    if (count > 0 && patterns == NULL) {
        return error_set(error, WSYNC_ERR_INVALID, "the patterns are NULL");
    }
    if (selects_the_same(&self->selection, patterns, count)) {
        return WSYNC_OK;
    }
    name_filter made = {0};
    wsync_status status = WSYNC_OK;
    for (size_t i = 0; status == WSYNC_OK && i < count; i++) {
        status = patterns[i] != NULL ? name_filter_add(&made, span_of_text(patterns[i]), error)
                                     : error_set(error, WSYNC_ERR_INVALID, "a pattern is NULL");
    }
    name_filter_destroy(status == WSYNC_OK ? &self->selection : &made);
    if (status == WSYNC_OK) {
        self->selection = made;
        self->generation++;
    }
    return status;
}

void target_note_new_memory(target *self) {
    binding_forget_digests(&self->binding);
    self->generation++;
}

wsync_status target_list_selected(const target *self, const manifest *tensors, uint32_t first,
                                  want_list *wants, wsync_error *error) {
    for (uint32_t tensor = first; tensor < tensors->count; tensor++) {
        if (target_selects(self, manifest_name(tensors, tensor))) {
            TRY(want_list_add_use(wants, tensors, tensor, NO_TENSOR,
                                  manifest_region(tensors, tensor), error));
        }
    }
    return WSYNC_OK;
}

wsync_status target_await_caller(target *self, wsync_stream stream, wsync_error *error) {
    return self->binding.has_host_tensors && stream != NULL
               ? plan_runner_await_caller(self->runner, self->resources->gpu, stream, error)
               : WSYNC_OK;
}

/* Digest number i is that of destination i. */
static wsync_status plan_destination(void *context, uint32_t destination, byte_range range,
                                     wsync_error *error) {
    target *self = context;
    const view_list *list = &self->binding.list;
    if (list->described.entries[destination].original != destination) {
        return WSYNC_OK;
    }
    const wsync_view *view = &list->views[destination];
    plan_copy copy = {.tensors = &list->described,
                      .tensor = destination,
                      .device = view->device,
                      .source = plan_side_of_view(view),
                      .target = plan_side_of_view(view),
                      .source_digest = destination,
                      .target_digest = COPY_NO_DIGEST};
    return plan_add(&self->reread_plan.plan, &copy, range, error);
}

static wsync_status compute_digests(target *self, wsync_stream stream, wsync_error *error) {
    const manifest *described = &self->binding.list.described;
    plan_runner *runner = self->runner;
    TRY(resources_claim_gpu(self->resources, self->binding.list.gpu, stream, error));
    TRY(plan_runner_use(runner, self->resources->gpu, stream, error));
    TRY(target_await_caller(self, stream, error));
    digests_reset(&runner->digests);
    TRY(digests_extend(&runner->digests, described->count, error));
    if (described->payload_bytes == 0) {
        return WSYNC_OK;
    }
    if (!self->reread_plan.is_built) {
        TRY(plan_runner_keep(runner, &self->reread_plan, NULL, described, plan_destination, self,
                             error));
    }
    TRY(plan_runner_replay(runner, &self->reread_plan, NULL, 0, error));
    TRY(plan_runner_fetch_digests(runner, error));
    return plan_runner_drain(runner, error);
}

wsync_status target_take_digests(target *self, wsync_stream stream, wsync_error *error) {
    device_trace_begin("weightsync verify");
    wsync_status status = compute_digests(self, stream, error);
    device_trace_end();
    if (status != WSYNC_OK) {
        plan_runner_drain_after_failure(self->runner);
    }
    return status;
}

wsync_status target_verify(target *self, wsync_stream stream,
                           void (*differs)(void *context, const char *name), void *context,
                           wsync_error *error) {
    TRY(target_take_digests(self, stream, error));
    const view_list *list = &self->binding.list;
    name_sample changed = {0};
    for (uint32_t i = 0; i < list->described.count; i++) {
        const destination_state *memory = binding_destination_state(&self->binding, i);
        if (memory->has_digest &&
            memory->digest != self->runner->digests.sums[list->described.entries[i].original]) {
            name_sample_add(&changed, list->views[i].name);
            if (differs != NULL) {
                differs(context, list->views[i].name);
            }
        }
    }
    if (changed.count > 0) {
        return error_set(error, WSYNC_ERR_CORRUPT, "what the producer sent is no longer in %s",
                         name_sample_text(&changed).text);
    }
    return WSYNC_OK;
}

bool target_has_digests(const target *self) {
    const binding *bound = &self->binding;
    for (size_t i = 0; i < bound->list.described.count; i++) {
        if (bound->states[i].has_digest) {
            return true;
        }
    }
    return false;
}

void target_free_memory(target *self) {
    kept_plan_destroy(&self->reread_plan);
}

void target_destroy(target *self) {
    target_free_memory(self);
    binding_destroy(&self->binding);
    name_filter_destroy(&self->selection);
}

/* Rereading the destinations, to see that they still hold what was applied. */
#include "common/tensor/name_sample.h"
#include "consumer/atomic/atomic.h"

/* Digest number i is that of destination i. */
static wsync_status plan_destination(void *context, uint32_t destination, byte_range range,
                                     wsync_error *error) {
    wsync_consumer *self = context;
    const view_list *list = &self->binding.list;
    if (list->described.entries[destination].holder != destination) {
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
    return plan_add(&self->verify_plan.plan, &copy, range, error);
}

static wsync_status compute_digests(wsync_consumer *self, wsync_stream stream, wsync_error *error) {
    const manifest *described = &self->binding.list.described;
    plan_runner *reader = &self->plan_runner;
    TRY(resources_claim_gpu(&self->resources, self->binding.list.gpu, stream, error));
    TRY(plan_runner_use(reader, self->resources.gpu, stream, error));
    if (self->binding.has_host_tensors && stream != NULL) {
        TRY(plan_runner_await_caller(reader, self->resources.gpu, stream, error));
    }
    digests_reset(&reader->digests);
    TRY(digests_extend(&reader->digests, described->count, error));
    if (described->payload_bytes == 0) {
        return WSYNC_OK;
    }
    if (!self->verify_plan.is_built) {
        TRY(plan_runner_keep(reader, &self->verify_plan, NULL, described, plan_destination, self,
                             error));
    }
    TRY(plan_runner_replay(reader, &self->verify_plan, NULL, 0, error));
    TRY(plan_runner_fetch_digests(reader, error));
    return plan_runner_drain(reader, error);
}

wsync_status consumer_take_digests(wsync_consumer *self, wsync_stream stream, wsync_error *error) {
    device_trace_begin("weightsync verify");
    wsync_status status = compute_digests(self, stream, error);
    device_trace_end();
    if (status != WSYNC_OK) {
        plan_runner_drain_after_failure(&self->plan_runner);
    }
    return status;
}

wsync_status consumer_reread(wsync_consumer *self, wsync_stream stream,
                             void (*differs)(void *context, const char *name), void *context,
                             wsync_error *error) {
    TRY(consumer_take_digests(self, stream, error));
    const view_list *list = &self->binding.list;
    name_sample changed = {0};
    for (uint32_t i = 0; i < list->described.count; i++) {
        const destination_state *memory = binding_destination_state(&self->binding, i);
        if (memory->has_digest &&
            memory->digest != self->plan_runner.digests.sums[list->described.entries[i].holder]) {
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

static bool has_any_digest(const binding *bound) {
    for (size_t i = 0; i < bound->list.described.count; i++) {
        if (bound->states[i].has_digest) {
            return true;
        }
    }
    return false;
}

wsync_status wsync_consumer_verify(wsync_consumer *consumer, wsync_stream stream,
                                   void (*differs)(void *context, const char *name), void *context,
                                   wsync_error *error) {
    TRY(consumer_check_idle(consumer, error));
    if (!has_any_digest(&consumer->binding)) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "there is nothing to verify against: the last update must have been "
                         "applied to these destinations, with digest = true");
    }
    wsync_status status = consumer_reread(consumer, stream, differs, context, error);
    if (status == WSYNC_ERR_CORRUPT) {
        consumer_mark_dirty(consumer);
        atomic_show_state(consumer);
    }
    return status;
}

/* Writing the bound destinations from the spare. */
#include "consumer/atomic/atomic_parts.h"
#include "consumer/output/apply.h"

static spare *spare_of(const wsync_update *update) {
    return &update->consumer->atomic->receive_thread.spare;
}

static bool is_fetched(const wsync_update *update, uint32_t destination) {
    const wsync_consumer *self = update->consumer;
    uint32_t entry = self->atomic->sources[destination];
    return entry != NO_TENSOR && self->binding.list.views[destination].device == WSYNC_CPU &&
           spare_of(update)->layout.homes[entry].device != WSYNC_CPU;
}

static wsync_status find_sources(wsync_update *update, wsync_error *error) {
    atomic_side *self = update->consumer->atomic;
    const binding *bound = &update->consumer->binding;
    spare *copy = spare_of(update);
    size_t count = bound->list.described.count;
    if (!array_reserve(&self->sources, &self->source_capacity, count, sizeof(*self->sources))) {
        return error_no_memory(error);
    }
    bool crosses_bus = false;
    self->fetches = false;
    uint32_t mirrored = 0; /* a mirror has the selected destinations, in their order */
    for (uint32_t i = 0; i < count; i++) {
        const wsync_view *view = &bound->list.views[i];
        uint32_t tensor = bound->assignments[i].tensor;
        self->sources[i] = NO_TENSOR;
        if (tensor != NO_TENSOR && bound->list.described.entries[i].bytes > 0) {
            self->sources[i] = mirrored;
            TRY(spare_find(copy, view, update->tensors->entries[tensor].dtype, &self->sources[i],
                           error));
            self->fetches |= is_fetched(update, i);
            crosses_bus |= view->device != WSYNC_CPU &&
                           copy->layout.homes[self->sources[i]].device == WSYNC_CPU;
        }
        mirrored += selection_takes(&update->consumer->selection, view->name);
    }
    return crosses_bus ? arena_pin(&copy->on_host, bound->list.gpu, error) : WSYNC_OK;
}

/* `data` is the destination's entry, where the destination's device can read it. */
static plan_copy copy_of(const wsync_update *update, uint32_t destination, const char *data) {
    const wsync_consumer *self = update->consumer;
    const wsync_view *view = &self->binding.list.views[destination];
    const manifest *held = &spare_of(update)->layout.described;
    uint32_t entry = self->atomic->sources[destination];
    return (plan_copy){.tensors = &self->binding.list.described,
                       .tensor = destination,
                       .device = view->device,
                       .source = {.address = (uintptr_t)data,
                                  .dtype = held->entries[entry].dtype,
                                  .covers = manifest_region(held, entry)},
                       .target = plan_side_of_view(view),
                       .store = self->binding.assignments[destination].stores,
                       .source_digest = COPY_NO_DIGEST,
                       .target_digest =
                           update->has_digests ? digest_as_held(destination) : COPY_NO_DIGEST};
}

static wsync_status plan_destination(void *context, uint32_t destination, byte_range range,
                                     wsync_error *error) {
    const wsync_update *update = context;
    wsync_consumer *self = update->consumer;
    uint32_t entry = self->atomic->sources[destination];
    if (entry == NO_TENSOR || is_fetched(update, destination)) {
        return WSYNC_OK;
    }
    const spare *copy = spare_of(update);
    const spare_home *home = &copy->layout.homes[entry];
    bool crosses_bus = home->device != self->binding.list.views[destination].device;
    plan_copy step = copy_of(update, destination,
                             crosses_bus ? arena_mapped(&copy->on_host, home->data) : home->data);
    return plan_add(&self->apply_plan.plan, &step, range, error);
}

static wsync_status plan_ahead(wsync_update *update, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    apply_basis basis = self->matched;
    basis.partial = 0;
    basis.route = spare_of(update)->layouts;
    if (self->apply_plan.is_built && memcmp(&basis, &self->planned, sizeof(basis)) == 0) {
        return WSYNC_OK;
    }
    self->apply_plan.is_built = false;
    self->planned = basis;
    TRY(find_sources(update, error));
    device_trace_begin("weightsync plan");
    wsync_status status =
        plan_runner_keep(&self->plan_runner, &self->apply_plan, NULL, &self->binding.list.described,
                         plan_destination, update, error);
    device_trace_end();
    return status;
}

/* Only until the spare mirrors the destinations: one tensor at a time, through host memory. */
static wsync_status fetch(wsync_update *update, uint32_t destination, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    uint32_t entry = self->atomic->sources[destination];
    wsync_view held = spare_view(spare_of(update), entry);
    uint64_t bytes = spare_of(update)->layout.described.entries[entry].bytes;
    char *fetched = NULL;
    scratch_start(&self->load.scratch, WSYNC_CPU);
    TRY(scratch_take(&self->load.scratch, bytes, 0, 1, &fetched, error));
    plan_runner_follow_caller(&self->plan_runner);
    TRY(device_ops_of(held.device)
            ->copy(held.device, fetched, held.data, bytes, self->plan_runner.stream, error));
    TRY(plan_runner_drain(&self->plan_runner, error));
    plan_copy step = copy_of(update, destination, fetched);
    TRY(plan_add(plan_runner_start_once(&self->plan_runner, NULL), &step,
                 payload_range_of(&self->binding.list.described.entries[destination]), error));
    return plan_runner_run_once(&self->plan_runner, NULL, 0, error);
}

wsync_status atomic_apply(wsync_update *update, wsync_stream stream, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    const manifest *destinations = &self->binding.list.described;
    plan_runner *copier = &self->plan_runner;
    TRY(reading_begin(update, stream, error));
    copy_pool_set_alone(self->resources.pool, true);
    TRY(plan_runner_use(copier, self->resources.gpu, stream, error));
    TRY(plan_ahead(update, error));
    TRY(digests_extend(&copier->digests, update->has_digests ? destinations->count : 0, error));
    TRY(apply_await_caller(update, stream, error));
    atomic_touch(update);
    if (destinations->payload_bytes > 0) {
        TRY(plan_runner_replay(copier, &self->apply_plan, NULL, 0, error));
    }
    for (uint32_t i = 0; self->atomic->fetches && i < destinations->count; i++) {
        TRY(is_fetched(update, i) ? fetch(update, i, error) : WSYNC_OK);
    }
    TRY(plan_runner_fetch_digests(copier, error));
    TRY(reading_note_queued(update, error));
    return plan_runner_drain(copier, error);
}

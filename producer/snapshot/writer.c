#include "producer/snapshot/writer.h"

#include <stdlib.h>

#include "common/tensor/dtype.h"
#include "common/tensor/view.h"

void snapshot_writer_init(snapshot_writer *self, resources *own, const dtype_rules *rules) {
    *self = (snapshot_writer){.own = own, .rules = rules, .buffers.values = &own->values};
    plan_runner_init(&self->runner, true, &own->values, &own->event_loop.waiter, own->pool);
}

void snapshot_writer_release(snapshot_writer *self) {
    for (buffer_side side = 0; side < BUFFER_SIDES; side++) {
        kept_plan_destroy(&self->plans[side]);
    }
    plan_runner_release(&self->runner);
    buffer_segments_free(&self->buffers.first);
    manifest_destroy(&self->held);
    view_list_destroy(&self->described);
    free(self->places);
    snapshot_writer_init(self, self->own, self->rules);
}

void snapshot_writer_begin(snapshot_writer *self) {
    snapshot_buffers_rewind(&self->buffers);
    manifest_clear(&self->held);
    self->placed_list = 0;
    self->is_described = false;
    for (buffer_side side = 0; side < BUFFER_SIDES; side++) {
        self->plans[side].is_built = false;
    }
}

/* Floats are cast now, which saves memory, but quantised only as they are sent. */
static wsync_status list_tensor(snapshot_writer *self, const wsync_view *view, uint32_t original,
                                wsync_error *error) {
    wsync_view kept = *view;
    TRY(dtype_rules_apply(self->rules, view, &kept.dtype, error));
    kept.dtype = dtype_is_castable(kept.dtype) ? kept.dtype : view->dtype;
    if (original >= self->held.count || self->held.entries[original].dtype != kept.dtype) {
        original = NO_TENSOR;
    }
    if (!array_reserve(&self->places, &self->place_capacity, self->held.count + 1,
                       sizeof(*self->places))) {
        return error_no_memory(error);
    }
    self->places[self->held.count] = (buffer_place){0};
    return manifest_add_view(&self->held, span_of_text(view->name), &kept, original, error);
}

static uint64_t own_bytes(const snapshot_writer *self, size_t tensor) {
    const manifest_entry *entry = &self->held.entries[tensor];
    return entry->original == tensor ? entry->bytes : 0;
}

static wsync_status place_list(snapshot_writer *self, const view_list *list, wsync_error *error) {
    uint64_t foreseen[2] = {0};
    for (size_t i = 0; i < list->described.count; i++) {
        TRY(list_tensor(self, &list->views[i], list->described.entries[i].original, error));
        foreseen[list->views[i].device != WSYNC_CPU] += snapshot_buffers_room(own_bytes(self, i));
    }
    for (size_t i = 0; i < list->described.count; i++) {
        wsync_device device = list->views[i].device;
        uint64_t bytes = own_bytes(self, i);
        if (bytes > 0) {
            TRY(snapshot_buffers_find_place(&self->buffers, device, bytes,
                                            foreseen[device != WSYNC_CPU], &self->places[i],
                                            error));
            foreseen[device != WSYNC_CPU] -= snapshot_buffers_room(bytes);
        }
    }
    return WSYNC_OK;
}

static plan_copy copy_of(const snapshot_writer *self, buffer_side side, uint32_t tensor,
                         const wsync_view *view) {
    const buffer_place *place = &self->places[tensor];
    const memory_block *block = &place->segment->sides[side];
    return (plan_copy){
        .tensors = &self->held,
        .tensor = tensor,
        .device = view->device,
        .source = plan_side_of_view(view),
        .target = {.address = (uintptr_t)(block->mapped != NULL ? block->mapped : block->data) +
                              place->offset,
                   .dtype = self->held.entries[tensor].dtype},
        .store = true,
        .source_digest = COPY_NO_DIGEST,
        .target_digest = COPY_NO_DIGEST};
}

typedef struct planning {
    snapshot_writer *self;
    buffer_side side;
    const wsync_view *views;
} planning;

static wsync_status plan_tensor(void *context, uint32_t tensor, byte_range range,
                                wsync_error *error) {
    const planning *job = context;
    if (own_bytes(job->self, tensor) == 0) {
        return WSYNC_OK;
    }
    plan_copy copy = copy_of(job->self, job->side, tensor, &job->views[tensor]);
    return plan_add(&job->self->plans[job->side].plan, &copy, range, error);
}

/* The GPU's copies are ordered by the stream itself. The host's must wait for it. */
static wsync_status follow_stream(snapshot_writer *self, wsync_device gpu, bool reads_host,
                                  wsync_stream stream, wsync_error *error) {
    TRY(resources_claim_gpu(self->own, gpu, stream, error));
    return reads_host && (gpu != WSYNC_CPU || stream != NULL)
               ? plan_runner_await_caller(&self->runner, self->own->gpu, stream, error)
               : plan_runner_use(&self->runner, self->own->gpu, stream, error);
}

wsync_status snapshot_writer_copy(snapshot_writer *self, buffer_side side, const tensor_list *from,
                                  wsync_stream stream, wsync_error *error) {
    TRY(follow_stream(self, from->given.gpu, from->has_host_tensors, stream, error));
    if (self->placed_list != from->id) {
        snapshot_writer_begin(self);
        TRY(place_list(self, &from->given, error));
        self->placed_list = from->id;
    }
    if (self->held.bytes == 0) {
        return WSYNC_OK;
    }
    kept_plan *kept = &self->plans[side];
    if (!kept->is_built) {
        planning job = {self, side, from->given.views};
        TRY(plan_runner_keep(&self->runner, kept, NULL, &self->held, plan_tensor, &job, error));
    }
    return plan_runner_replay(&self->runner, kept, NULL, 0, error);
}

wsync_status snapshot_writer_add(snapshot_writer *self, buffer_side side, const wsync_view *view,
                                 wsync_stream stream, wsync_error *error) {
    TRY(view_check(view, true, error));
    uint32_t tensor = (uint32_t)self->held.count;
    TRY(list_tensor(self, view, NO_TENSOR, error));
    const manifest_entry *entry = &self->held.entries[tensor];
    if (entry->bytes == 0) {
        return WSYNC_OK;
    }
    TRY(follow_stream(self, view->device, view->device == WSYNC_CPU, stream, error));
    TRY(snapshot_buffers_find_place(&self->buffers, view->device, entry->bytes, 0,
                                    &self->places[tensor], error));
    plan_copy copy = copy_of(self, side, tensor, view);
    TRY(plan_add(plan_runner_start_once(&self->runner, NULL), &copy, payload_range_of(entry),
                 error));
    return plan_runner_run_once(&self->runner, NULL, 0, error);
}

/* `views` has room for every tensor. */
static wsync_status describe(snapshot_writer *self, wsync_view *views, tensor_list *fresh,
                             wsync_error *error) {
    size_t count = self->held.count;
    for (size_t i = 0; i < count; i++) {
        const buffer_place *place = &self->places[self->held.entries[i].original];
        views[i] = manifest_view(&self->held, i);
        if (place->segment != NULL) {
            views[i].data = place->segment->sides[BUFFER_FRONT].data + place->offset;
            views[i].device = place->segment->sides[BUFFER_FRONT].device;
        }
    }
    if (view_list_equals(&self->described, views, count)) {
        return WSYNC_OK;
    }
    view_list_destroy(&self->described);
    TRY(tensor_list_create(fresh, views, count, true, self->rules, error));
    wsync_status status = view_list_create(&self->described, views, count, true, error);
    if (status != WSYNC_OK) {
        tensor_list_destroy(fresh);
    }
    return status;
}

wsync_status snapshot_writer_finish(snapshot_writer *self, tensor_list *fresh, wsync_error *error) {
    TRY(plan_runner_drain(&self->runner, error));
    if (self->is_described) {
        return WSYNC_OK;
    }
    wsync_view *views = calloc(self->held.count + 1, sizeof(*views));
    wsync_status status =
        views != NULL ? describe(self, views, fresh, error) : error_no_memory(error);
    free(views);
    self->is_described = status == WSYNC_OK;
    return status;
}

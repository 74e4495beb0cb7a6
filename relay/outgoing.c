#include "relay/outgoing.h"

#include <stdlib.h>

void outgoing_init(outgoing *self, spare_writer *writer) {
    resources *own = &writer->resources;
    self->writer = writer;
    plan_runner_init(&self->runner, false, &own->values, &own->event_loop.waiter, own->pool);
    self->tensors = (target){.resources = own, .runner = &self->runner};
}

void outgoing_destroy(outgoing *self) {
    target_destroy(&self->tensors);
    plan_runner_release(&self->runner);
    free(self->digests);
}

wsync_status outgoing_list(outgoing *self, const manifest *tensors, bool is_disjoint,
                           wsync_error *error) {
    const spare_layout *layout = &self->writer->spare.layout;
    wsync_view *views = calloc(tensors->count + 1, sizeof(*views));
    if (views == NULL ||
        !array_reserve(&self->digests, &self->capacity, tensors->count + 1, sizeof(uint64_t))) {
        free(views);
        return error_no_memory(error);
    }
    for (size_t i = 0; i < tensors->count; i++) {
        span holder = manifest_name_span(tensors, tensors->entries[i].original);
        uint32_t entry = manifest_find(&layout->described, holder);
        views[i] = manifest_view(tensors, i);
        views[i].data = entry != NO_TENSOR ? layout->memory[entry].data : NULL;
    }
    self->is_disjoint = is_disjoint;
    wsync_status status = target_bind(&self->tensors, views, tensors->count, 0, error);
    free(views);
    return status;
}

wsync_status outgoing_note_digests(outgoing *self, wsync_error *error) {
    const manifest *tensors = &self->tensors.binding.list.described;
    const held_tensors *held = &self->writer->reader.held;
    for (size_t i = 0; i < tensors->count; i++) {
        uint32_t row = manifest_find(&held->names, manifest_name_span(tensors, i));
        bool has_bytes = tensors->entries[i].bytes > 0;
        if (has_bytes && (row == NO_TENSOR || !held->rows[row].has_digest)) {
            return error_set(error, WSYNC_ERR_UNSUPPORTED, "the relay has no digest of %.300s",
                             manifest_name(tensors, i));
        }
        self->digests[i] = has_bytes ? held->rows[row].digest : 0;
    }
    return WSYNC_OK;
}

wsync_status outgoing_reread(outgoing *self, wsync_error *error) {
    const manifest *tensors = &self->tensors.binding.list.described;
    TRY(target_take_digests(&self->tensors, NULL, error));
    name_sample damaged = {0};
    for (size_t i = 0; i < tensors->count; i++) {
        if (self->runner.digests.sums[tensors->entries[i].original] != self->digests[i]) {
            name_sample_add(&damaged, manifest_name(tensors, i));
        }
    }
    return damaged.count == 0
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_CORRUPT,
                           "the relay's memory no longer has the trainer's bytes of %s",
                           name_sample_text(&damaged).text);
}

static wsync_status reread(void *context, wsync_error *error) {
    return outgoing_reread(context, error);
}

forwarded outgoing_as_forwarded(outgoing *self) {
    return (forwarded){.tensors = &self->tensors.binding.list,
                       .is_disjoint = self->is_disjoint,
                       .digests = self->digests,
                       .reread = {reread, self}};
}

#include "relay/outgoing.h"

#include <stdlib.h>

void outgoing_destroy(outgoing *self) {
    view_list_destroy(&self->tensors);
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
    wsync_status status = WSYNC_OK;
    if (!view_list_equals(&self->tensors, views, tensors->count)) {
        view_list_destroy(&self->tensors);
        status = view_list_create(&self->tensors, views, tensors->count, true, error);
    }
    free(views);
    return status;
}

wsync_status outgoing_note_digests(outgoing *self, wsync_error *error) {
    const manifest *tensors = &self->tensors.described;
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

forwarded outgoing_as_forwarded(outgoing *self) {
    return (forwarded){
        .tensors = &self->tensors, .is_disjoint = self->is_disjoint, .digests = self->digests};
}

#include "producer/machine/changes.h"

#include <stdlib.h>

uint64_t changes_begin(changes *self, bool partial) {
    if (!self->is_listed) {
        self->all_at = self->revision;
        self->manifest_id = 0;
        manifest_clear(&self->names);
    }
    self->is_partial = partial;
    self->is_listed = false;
    return ++self->revision;
}

static wsync_status note_name(changes *self, span name, wsync_error *error) {
    size_t index = manifest_find(&self->names, name);
    if (index == NO_TENSOR) {
        index = self->names.count;
        if (!array_reserve(&self->changed_at, &self->capacity, index + 1, sizeof(uint64_t))) {
            return error_no_memory(error);
        }
        TRY(manifest_add(&self->names, name, WSYNC_UINT8, 0, NULL, NO_TENSOR, error));
    }
    self->changed_at[index] = self->revision;
    return WSYNC_OK;
}

wsync_status changes_list(changes *self, const manifest *tensors, uint64_t manifest_id,
                          wsync_error *error) {
    if (!self->is_partial || self->is_listed) {
        return WSYNC_OK;
    }
    if (manifest_id != 0 && manifest_id == self->manifest_id) {
        for (uint64_t *at = self->changed_at; at < self->changed_at + self->names.count; at++) {
            *at = *at == self->listed_at ? self->revision : *at;
        }
    } else {
        for (size_t i = 0; i < tensors->count; i++) {
            TRY(note_name(self, manifest_name_span(tensors, i), error));
        }
    }
    self->is_listed = true;
    self->manifest_id = manifest_id;
    self->listed_at = self->revision;
    return WSYNC_OK;
}

static uint64_t last_change_apart_from(const changes *self, uint64_t revision) {
    uint64_t last = self->all_at;
    for (size_t i = 0; i < self->names.count; i++) {
        last = self->changed_at[i] != revision ? LARGER(last, self->changed_at[i]) : last;
    }
    return last;
}

uint64_t changes_base(const changes *self) {
    return last_change_apart_from(self, self->revision);
}

uint64_t changes_guess_base(const changes *self, span first) {
    uint32_t index = manifest_find(&self->names, first);
    return last_change_apart_from(self, index != NO_TENSOR ? self->changed_at[index] : 0);
}

void changes_destroy(changes *self) {
    manifest_destroy(&self->names);
    free(self->changed_at);
    *self = (changes){0};
}

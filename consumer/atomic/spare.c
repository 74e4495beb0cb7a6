#include "consumer/atomic/spare.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/tensor/view.h"

/* ---- Its layout ---- */

wsync_device spare_device(const spare *self) {
    return self->on_gpu.device;
}

static arena *arena_of(spare *self, wsync_device device) {
    return device == WSYNC_CPU ? &self->on_host : &self->on_gpu;
}

void spare_start(spare *self, wsync_device device, bool is_mirror) {
    spare_layout last = self->layout;
    self->layout = self->earlier;
    self->earlier = last;
    manifest_clear(&self->layout.described);
    self->is_mirror = is_mirror;
    arena_rewind(&self->on_host, WSYNC_CPU);
    arena_rewind(&self->on_gpu, device);
}

/* With no memory yet. */
static wsync_status add_entry(spare *self, const wsync_view *view, wsync_device device,
                              uint32_t original, wsync_error *error) {
    spare_layout *layout = &self->layout;
    size_t entry = layout->described.count;
    if (!array_reserve(&layout->memory, &layout->capacity, entry + 1, sizeof(entry_memory))) {
        return error_no_memory(error);
    }
    layout->memory[entry] = (entry_memory){.device = device};
    return manifest_add_view(&layout->described, span_of_text(view->name), view, original, error);
}

static wsync_status explain_no_room(const arena *memory, wsync_status status, wsync_error *error) {
    if (status != WSYNC_OK) {
        error_add_context(error, "no room for the spare copy of apply = atomic%s",
                          memory->device != WSYNC_CPU ? " (spare_device = cpu keeps it off the GPU)"
                                                      : "");
    }
    return status;
}

static wsync_status take_memory(spare *self, size_t entry, wsync_error *error) {
    entry_memory *own = &self->layout.memory[entry];
    uint64_t bytes = self->layout.described.entries[entry].bytes;
    arena *memory = arena_of(self, own->device);
    return bytes > 0 ? explain_no_room(memory, arena_take(memory, bytes, &own->data, error), error)
                     : WSYNC_OK;
}

/* `originals` has, for each original among `tensors`, 1 + the entry that has its bytes. */
static wsync_status add_selected(spare *self, const manifest *tensors, const wsync_view *views,
                                 const name_filter *selection, uint32_t *originals,
                                 wsync_error *error) {
    uint64_t on_host = 0;
    uint64_t on_gpu = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        wsync_view view = manifest_view(tensors, i);
        if (!selection_takes(selection, view.name)) {
            continue;
        }
        bool stays_on_host = views != NULL && views[i].device == WSYNC_CPU;
        wsync_device device = stays_on_host ? WSYNC_CPU : spare_device(self);
        uint32_t *original = &originals[tensors->entries[i].original];
        TRY(add_entry(self, &view, device, *original > 0 ? *original - 1 : NO_TENSOR, error));
        if (*original == 0) {
            *original = (uint32_t)self->layout.described.count;
            *(device == WSYNC_CPU ? &on_host : &on_gpu) +=
                round_up(tensors->entries[i].bytes, ARENA_ALIGNMENT);
        }
    }
    TRY(explain_no_room(&self->on_gpu, arena_reserve(&self->on_gpu, on_gpu, error), error));
    return explain_no_room(&self->on_host, arena_reserve(&self->on_host, on_host, error), error);
}

wsync_status spare_lay_out(spare *self, const manifest *tensors, const wsync_view *views,
                           const name_filter *selection, wsync_error *error) {
    uint32_t *originals = calloc(tensors->count + 1, sizeof(*originals));
    if (originals == NULL) {
        return error_no_memory(error);
    }
    wsync_status status = add_selected(self, tensors, views, selection, originals, error);
    free(originals);
    TRY(status);
    spare_layout *layout = &self->layout;
    for (size_t i = 0; i < layout->described.count; i++) {
        uint32_t original = layout->described.entries[i].original;
        layout->memory[i].data = layout->memory[original].data;
        layout->memory[i].device = layout->memory[original].device;
        layout->memory[original].sharers += original != i;
        TRY(original == i ? take_memory(self, i, error) : WSYNC_OK);
    }
    return WSYNC_OK;
}

wsync_status spare_place(spare *self, wsync_view *view, wsync_error *error) {
    spare_layout *layout = &self->layout;
    uint32_t entry = manifest_find(&layout->described, span_of_text(view->name));
    bool is_added = entry == NO_TENSOR;
    if (is_added) {
        entry = (uint32_t)layout->described.count;
        TRY(add_entry(self, view, spare_device(self), NO_TENSOR, error));
    }
    wsync_view held = spare_view(self, entry);
    if (held.dtype != view->dtype ||
        !shapes_equal(held.ndim, held.shape, view->ndim, view->shape)) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "the partial update has %.300s as %s, but the version before it as %s",
                         view->name, view_describe(view).text, view_describe(&held).text);
    }
    /* A partial update may give one of two tied names values of its own. */
    entry_memory *own = &layout->memory[entry];
    uint32_t *sharers = &layout->memory[layout->described.entries[entry].original].sharers;
    bool leaves = !own->has_left && *sharers > 0;
    if (is_added || held.data == NULL || leaves) {
        TRY(take_memory(self, entry, error));
        own->has_left |= leaves;
        *sharers -= leaves;
        self->layouts++;
    }
    view->data = layout->memory[entry].data;
    return WSYNC_OK;
}

static bool layouts_equal(const spare_layout *a, const spare_layout *b) {
    bool equal = manifests_equal(&a->described, &b->described);
    for (size_t i = 0; equal && i < a->described.count; i++) {
        equal =
            a->memory[i].data == b->memory[i].data && a->memory[i].device == b->memory[i].device;
    }
    return equal;
}

bool spare_finish(spare *self) {
    arena_trim(&self->on_host);
    arena_trim(&self->on_gpu);
    uint64_t changes = self->on_host.changes + self->on_gpu.changes;
    bool differs = changes != self->arena_changes || !layouts_equal(&self->layout, &self->earlier);
    self->arena_changes = changes;
    self->layouts += differs;
    return differs;
}

wsync_view spare_view(const spare *self, size_t entry) {
    wsync_view view = manifest_view(&self->layout.described, entry);
    view.data = self->layout.memory[entry].data;
    view.device = self->layout.memory[entry].device;
    return view;
}

wsync_status spare_pin(spare *self, wsync_device gpu, wsync_error *error) {
    wsync_status status = arena_pin(&self->on_host, gpu, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "the spare copy of apply = atomic");
    }
    return status;
}

char *spare_mapped(const spare *self, size_t entry) {
    return arena_mapped(&self->on_host, self->layout.memory[entry].data);
}

static bool holds_all_of(const manifest *described, uint32_t entry, const wsync_view *wanted,
                         wsync_dtype sent_as) {
    const manifest_entry *held = &described->entries[entry];
    return (held->dtype == wanted->dtype || held->dtype == sent_as) &&
           shapes_equal(held->ndim, manifest_whole_shape(described, entry), wanted->ndim,
                        view_whole_shape(wanted)) &&
           region_contains(manifest_region(described, entry), region_of_view(wanted));
}

wsync_status spare_find(const spare *self, const wsync_view *wanted, wsync_dtype sent_as,
                        uint32_t *entry, wsync_error *error) {
    const manifest *described = &self->layout.described;
    if (*entry < described->count && strcmp(manifest_name(described, *entry), wanted->name) == 0 &&
        holds_all_of(described, *entry, wanted, sent_as)) {
        return WSYNC_OK;
    }
    for (*entry = manifest_find(described, span_of_text(wanted->name)); *entry != NO_TENSOR;
         *entry = described->entries[*entry].next_part) {
        if (holds_all_of(described, *entry, wanted, sent_as)) {
            return WSYNC_OK;
        }
    }
    return error_set(error, WSYNC_ERR_INVALID,
                     "version %" PRId64 " was staged for what was bound and selected when it came, "
                     "which lacks %.300s as %s; with apply = atomic, bind and select before the "
                     "version is sent, and bind nothing in order to load whole tensors",
                     self->last.version, wanted->name, view_describe(wanted).text);
}

/* ---- What it holds ---- */

/* Keeps a tie if its original is there too. */
static wsync_status add_listed(manifest *into, const manifest *from, size_t index, bool keeps_tie,
                               wsync_error *error) {
    const manifest_entry *entry = &from->entries[index];
    uint32_t original = keeps_tie && entry->original != index
                            ? manifest_find(into, manifest_name_span(from, entry->original))
                            : NO_TENSOR;
    return manifest_add(into, manifest_name_span(from, index), entry->dtype, entry->ndim,
                        manifest_shape(from, index), original, error);
}

/* Whether a partial update sends names of this tie separately, and so perhaps with other values. */
static bool splits_tie(const manifest *listed, uint32_t first, const manifest *tensors) {
    uint32_t original = NO_TENSOR;
    for (uint32_t name = first; name != NO_TENSOR; name = listed->entries[name].next_tied) {
        uint32_t sent = manifest_find(tensors, manifest_name_span(listed, name));
        if (sent != NO_TENSOR && original != NO_TENSOR &&
            tensors->entries[sent].original != original) {
            return true;
        }
        original = sent != NO_TENSOR ? tensors->entries[sent].original : original;
    }
    return false;
}

static wsync_status drop_split_ties(manifest *listed, const manifest *tensors, wsync_error *error) {
    bool is_split = false;
    for (uint32_t i = 0; !is_split && i < listed->count; i++) {
        const manifest_entry *entry = &listed->entries[i];
        is_split =
            entry->original == i && entry->next_tied != NO_TENSOR && splits_tie(listed, i, tensors);
    }
    if (!is_split) {
        return WSYNC_OK;
    }
    manifest tied = *listed;
    *listed = (manifest){0};
    wsync_status status = WSYNC_OK;
    for (size_t i = 0; status == WSYNC_OK && i < tied.count; i++) {
        bool keeps_tie =
            tied.entries[i].original != i && !splits_tie(&tied, tied.entries[i].original, tensors);
        status = add_listed(listed, &tied, i, keeps_tie, error);
    }
    manifest_destroy(&tied);
    return status;
}

wsync_status spare_record(spare *self, const offer *taken, const char *transport,
                          const manifest *tensors, wsync_error *error) {
    manifest *listed = &self->listed;
    bool is_listed = !taken->partial && manifests_equal(listed, tensors);
    if (!taken->partial && !is_listed) {
        manifest_clear(listed);
    }
    TRY(taken->partial ? drop_split_ties(listed, tensors, error) : WSYNC_OK);
    if (!array_reserve(&self->is_new, &self->new_capacity, listed->count + tensors->count + 1,
                       sizeof(bool))) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < tensors->count; i++) {
        uint32_t tensor =
            is_listed ? (uint32_t)i : manifest_find(listed, manifest_name_span(tensors, i));
        if (tensor == NO_TENSOR) {
            tensor = (uint32_t)listed->count;
            TRY(add_listed(listed, tensors, i, !taken->partial, error));
        }
        self->is_new[tensor] = true;
    }
    self->has_full |= !taken->partial;
    self->full_is_new |= !taken->partial;
    self->last = *taken;
    self->transport = transport;
    return WSYNC_OK;
}

wsync_status spare_list(const spare *self, bool only_new, manifest *into, wsync_error *error) {
    for (size_t i = 0; i < self->listed.count; i++) {
        TRY(!only_new || self->is_new[i] ? add_listed(into, &self->listed, i, true, error)
                                         : WSYNC_OK);
    }
    return WSYNC_OK;
}

bool spare_has_uncommitted(const spare *self) {
    return self->listed.count > 0 && memchr(self->is_new, true, self->listed.count) != NULL;
}

void spare_note_commit(spare *self) {
    if (self->listed.count > 0) {
        memset(self->is_new, 0, self->listed.count * sizeof(bool));
    }
    self->full_is_new = false;
}

void spare_forget(spare *self) {
    manifest_clear(&self->listed);
    self->has_full = self->full_is_new = false;
}

static void destroy_layout(spare_layout *self) {
    manifest_destroy(&self->described);
    free(self->memory);
}

void spare_release(spare *self) {
    arena_release(&self->on_host);
    arena_release(&self->on_gpu);
    destroy_layout(&self->layout);
    destroy_layout(&self->earlier);
    manifest_destroy(&self->listed);
    free(self->is_new);
    *self = (spare){.on_host = self->on_host, .on_gpu = self->on_gpu, .layouts = self->layouts + 1};
}

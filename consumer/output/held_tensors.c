#include "consumer/output/held_tensors.h"

#include <stdlib.h>

#define FOR_PARTS(part, bound, first)                                                              \
    for (uint32_t(part) = (first); (part) != NO_TENSOR;                                            \
         (part) = (bound)->list.described.entries[part].next_part)

void held_tensors_destroy(held_tensors *self) {
    manifest_destroy(&self->names);
    free(self->rows);
    *self = (held_tensors){0};
}

static held_basis basis_of(const held_update *update) {
    bool partial = update->from->offer.partial;
    return (held_basis){update->from->manifest_generation, update->into->generation,
                        partial ? update->into->binds : 0, update->applies, partial};
}

static bool is_as_recorded(const held_update *update) {
    held_basis basis = basis_of(update);
    return basis.manifest != 0 && memcmp(&basis, &update->held->recorded, sizeof(basis)) == 0;
}

/* ---- A name's destinations ---- */

static void add_hashes(view_hashes *hashes, const wsync_view *view) {
    region part = region_of_view(view);
    uint64_t form = view->dtype;
    uint64_t place = (uintptr_t)view->data;
    for (int axis = 0; axis < part.ndim; axis++) {
        form = hash_mix(hash_mix(form + (uint64_t)part.offset[axis]) + (uint64_t)part.shape[axis]);
        place = view->strides != NULL ? hash_mix(place) + (uint64_t)view->strides[axis] : place;
    }
    hashes->form += form;
    hashes->place += hash_mix(place + form);
}

/* NO_TENSOR unless it is selected, and has a destination with elements. */
static uint32_t find_destination(const held_update *update, span name) {
    const binding *bound = &update->into->binding;
    uint32_t first = selection_takes(&update->into->selection, name.data)
                         ? manifest_find(&bound->list.described, name)
                         : NO_TENSOR;
    FOR_PARTS(part, bound, first) {
        if (bound->list.described.entries[part].bytes > 0) {
            return part;
        }
    }
    return NO_TENSOR;
}

static view_hashes hashes_of(const binding *bound, uint32_t first) {
    view_hashes hashes = {0};
    FOR_PARTS(part, bound, first) {
        if (bound->list.described.entries[part].bytes > 0) {
            add_hashes(&hashes, &bound->list.views[part]);
        }
    }
    return hashes;
}

/* A target with fewer names than the last does not show what else is in the same memory. */
static void note_place(const binding *bound, held_tensor *row, uint32_t first) {
    view_hashes hashes = hashes_of(bound, first);
    if (hashes.place != row->hashes.place) {
        row->is_aliased = row->is_overlapped = false;
    }
    row->hashes = hashes;
    FOR_PARTS(part, bound, first) {
        const manifest_entry *entry = &bound->list.described.entries[part];
        row->is_aliased |= entry->original != part || entry->next_tied != NO_TENSOR;
        row->is_overlapped |= binding_is_shared(bound, part);
    }
}

/* ---- Confirming ---- */

wsync_status held_tensors_confirm(const held_update *update, wsync_stream stream,
                                  wsync_error *error) {
    const binding *bound = &update->into->binding;
    held_tensors *self = update->held;
    if (is_as_recorded(update) || update->fills_spare) {
        return WSYNC_OK;
    }
    self->recorded.manifest = 0;
    bool is_reread = false;
    for (size_t i = 0; i < self->names.count; i++) {
        held_tensor *row = &self->rows[i];
        span name = manifest_name_span(&self->names, i);
        bool is_in_doubt = row->is_taken && row->bind != update->into->binds &&
                           manifest_find(update->from->tensors, name) == NO_TENSOR;
        uint32_t first = is_in_doubt ? find_destination(update, name) : NO_TENSOR;
        view_hashes hashes = hashes_of(bound, first);
        if (first == NO_TENSOR || hashes.form != row->hashes.form) {
            continue;
        }
        TRY(row->has_digest && !is_reread ? target_take_digests(update->into, stream, error)
                                          : WSYNC_OK);
        is_reread |= row->has_digest;
        uint64_t digest = 0;
        FOR_PARTS(part, bound, row->has_digest ? first : NO_TENSOR) {
            digest +=
                update->into->runner->digests.sums[bound->list.described.entries[part].original];
        }
        if (row->has_digest ? digest == row->digest : hashes.place == row->hashes.place) {
            note_place(bound, row, first);
            row->bind = update->into->binds;
        }
    }
    return WSYNC_OK;
}

/* ---- Checking ---- */

static void note_sent(held_tensors *self, const manifest *tensors) {
    for (size_t i = 0; i < self->names.count; i++) {
        self->rows[i].sent_as = self->rows[i].tie_sent_as = NO_TENSOR;
    }
    for (uint32_t tensor = 0; tensor < tensors->count; tensor++) {
        uint32_t index = manifest_find(&self->names, manifest_name_span(tensors, tensor));
        if (index != NO_TENSOR) {
            self->rows[index].sent_as = tensor;
            self->rows[self->rows[index].tie].tie_sent_as = tensors->entries[tensor].original;
        }
    }
}

static wsync_status refuse_tied(const held_update *update, uint32_t index, wsync_error *error) {
    const held_tensors *self = update->held;
    return error_set(
        error, WSYNC_ERR_MISMATCH,
        "the partial update has %.300s, but not %.300s, which the producer has tied "
        "to it and this consumer may keep apart; send both",
        manifest_name(update->from->tensors, self->rows[self->rows[index].tie].tie_sent_as),
        manifest_name(&self->names, index));
}

static wsync_status refuse_lacking(const held_update *update, uint32_t index, wsync_error *error) {
    const held_tensors *self = update->held;
    return error_set(error, WSYNC_ERR_MISMATCH,
                     "the partial update leaves out %.300s, which %s; it needs a full update",
                     manifest_name(&self->names, index),
                     self->rows[index].is_taken
                         ? "is not known to be in this target as the producer last sent it"
                         : "this consumer did not take when the producer last sent it");
}

/* `writer` is NO_TENSOR if it is not known. */
static wsync_status refuse_overwrite(const held_update *update, uint32_t index, uint32_t writer,
                                     wsync_error *error) {
    return error_set(
        error, WSYNC_ERR_MISMATCH,
        "the partial update leaves out %.300s, but would overwrite it, since it shares "
        "its memory with %.300s in the consumer; send both",
        manifest_name(&update->held->names, index),
        writer != NO_TENSOR ? manifest_name(update->from->tensors, writer) : "another destination");
}

static bool is_surely_tied(const held_update *update, uint32_t index, uint32_t tensor) {
    const held_tensors *self = update->held;
    uint32_t other = manifest_find(&self->names, manifest_name_span(update->from->tensors, tensor));
    uint32_t tie = self->rows[index].tie;
    return other != NO_TENSOR && self->rows[other].tie == tie && !self->rows[tie].is_split;
}

static wsync_status check_destination(const held_update *update, uint32_t index,
                                      uint32_t destination, wsync_error *error) {
    const binding *bound = &update->into->binding;
    const held_tensor *row = &update->held->rows[index];
    uint32_t writer = binding_destination_state(bound, destination)->writer;
    if (writer != NO_TENSOR ? !is_surely_tied(update, index, writer)
                            : bound->writes_shared && binding_is_shared(bound, destination)) {
        return refuse_overwrite(update, index, writer, error);
    }
    if (writer != NO_TENSOR) {
        return WSYNC_OK;
    }
    if (update->held->rows[row->tie].tie_sent_as != NO_TENSOR) {
        return refuse_tied(update, index, error);
    }
    return update->fills_spare || (row->is_taken && row->bind == update->into->binds)
               ? WSYNC_OK
               : refuse_lacking(update, index, error);
}

/* For a tensor that was taken, and that the present target lacks: it is where it was put then. */
static wsync_status check_unbound(const held_update *update, uint32_t index, wsync_error *error) {
    const held_tensors *self = update->held;
    const held_tensor *row = &self->rows[index];
    const binding *bound = &update->into->binding;
    size_t count = row->is_aliased || row->is_overlapped ? self->names.count : 0;
    for (const held_tensor *other = self->rows; other < self->rows + count; other++) {
        uint32_t first = other->sent_as != NO_TENSOR ? bound->firsts[other->sent_as] : NO_TENSOR;
        if (first == NO_TENSOR) {
            continue;
        }
        if (hashes_of(bound, first).place == row->hashes.place) {
            return is_surely_tied(update, index, other->sent_as)
                       ? WSYNC_OK
                       : refuse_overwrite(update, index, other->sent_as, error);
        }
        if (row->is_overlapped && (other->is_overlapped || !other->is_taken)) {
            return refuse_overwrite(update, index, NO_TENSOR, error);
        }
    }
    return self->rows[row->tie].tie_sent_as != NO_TENSOR ? refuse_tied(update, index, error)
                                                         : WSYNC_OK;
}

static wsync_status check_left_out(const held_update *update, uint32_t index, wsync_error *error) {
    const held_tensor *row = &update->held->rows[index];
    span name = manifest_name_span(&update->held->names, index);
    /* The engine behind a spare may yet want this name, and is not told of such a tie. */
    const held_tensor *tie = &update->held->rows[row->tie];
    if (update->fills_spare && (tie->is_split || tie->is_late) && tie->tie_sent_as != NO_TENSOR) {
        return refuse_tied(update, index, error);
    }
    if (!selection_takes(&update->into->selection, name.data)) {
        return WSYNC_OK;
    }
    if (update->applies) {
        uint32_t first = find_destination(update, name);
        FOR_PARTS(part, &update->into->binding, first) {
            bool has_bytes = update->into->binding.list.described.entries[part].bytes > 0;
            TRY(has_bytes ? check_destination(update, index, part, error) : WSYNC_OK);
        }
        return first == NO_TENSOR && row->is_taken ? check_unbound(update, index, error) : WSYNC_OK;
    }
    if (tie->tie_sent_as != NO_TENSOR) {
        return refuse_tied(update, index, error);
    }
    return row->is_taken || update->fills_spare ? WSYNC_OK : refuse_lacking(update, index, error);
}

wsync_status held_tensors_check(const held_update *update, wsync_error *error) {
    held_tensors *self = update->held;
    if (is_as_recorded(update)) {
        return WSYNC_OK;
    }
    self->recorded.manifest = 0;
    note_sent(self, update->from->tensors);
    for (uint32_t i = 0; i < self->names.count; i++) {
        if (self->rows[i].sent_as == NO_TENSOR && self->rows[i].has_bytes) {
            TRY(check_left_out(update, i, error));
        }
    }
    return WSYNC_OK;
}

/* ---- Recording ---- */

static wsync_status add_name(held_tensors *self, const manifest *tensors, uint32_t tensor,
                             wsync_error *error) {
    uint32_t index = (uint32_t)self->names.count;
    if (!array_reserve(&self->rows, &self->capacity, index + 1, sizeof(held_tensor))) {
        return error_no_memory(error);
    }
    self->rows[index] = (held_tensor){.tie = index, .sent_as = tensor, .tie_sent_as = NO_TENSOR};
    return manifest_add(&self->names, manifest_name_span(tensors, tensor), WSYNC_UINT8, 0, NULL,
                        NO_TENSOR, error);
}

static wsync_status list_full(held_tensors *self, const manifest *tensors, wsync_error *error) {
    manifest_clear(&self->names);
    for (uint32_t tensor = 0; tensor < tensors->count; tensor++) {
        TRY(add_name(self, tensors, tensor, error));
        self->rows[tensor].tie = tensors->entries[tensor].original;
    }
    return WSYNC_OK;
}

static void merge_ties(held_tensors *self, uint32_t kept, uint32_t merged) {
    self->rows[kept].is_late = true;
    self->rows[kept].is_split |= self->rows[merged].is_split;
    self->rows[kept].tie_sent_as =
        SMALLER(self->rows[kept].tie_sent_as, self->rows[merged].tie_sent_as);
    for (size_t i = 0; i < self->names.count; i++) {
        self->rows[i].tie = self->rows[i].tie == merged ? kept : self->rows[i].tie;
    }
}

/* Names that come separately may still be tied: an iterator sends those twice. */
static wsync_status list_partial(held_tensors *self, const manifest *tensors, wsync_error *error) {
    for (uint32_t tensor = 0; tensor < tensors->count; tensor++) {
        uint32_t original = tensors->entries[tensor].original;
        uint32_t index = manifest_find(&self->names, manifest_name_span(tensors, tensor));
        if (index == NO_TENSOR) {
            index = (uint32_t)self->names.count;
            TRY(add_name(self, tensors, tensor, error));
        } else {
            held_tensor *tie = &self->rows[self->rows[index].tie];
            tie->is_split |= tie->tie_sent_as != original;
        }
        uint32_t kept =
            self->rows[manifest_find(&self->names, manifest_name_span(tensors, original))].tie;
        if (self->rows[index].tie != kept) {
            merge_ties(self, kept, self->rows[index].tie);
        }
    }
    return WSYNC_OK;
}

/* For a tensor that the update has, or has changed under a tied name. */
static void describe(const held_update *update, uint32_t index) {
    held_tensor *row = &update->held->rows[index];
    span name = manifest_name_span(&update->held->names, index);
    bool is_sent = row->sent_as != NO_TENSOR;
    row->has_bytes =
        is_sent ? update->from->tensors->entries[row->sent_as].bytes > 0 : row->has_bytes;
    row->has_digest = false;
    row->bind = 0;
    if (update->applies) {
        row->destination = find_destination(update, name);
        row->is_taken = row->destination != NO_TENSOR;
        note_place(&update->into->binding, row, row->destination);
        return;
    }
    row->hashes = (view_hashes){0};
    row->is_taken = is_sent && selection_takes(&update->into->selection, name.data);
    if (row->is_taken) {
        wsync_view whole = manifest_view(update->from->tensors, row->sent_as);
        add_hashes(&row->hashes, &whole);
    }
}

/* For a tensor that is left out. An apply has already refused to overwrite one that is selected. */
static bool may_be_overwritten(const held_update *update, uint32_t index) {
    const held_tensor *row = &update->held->rows[index];
    const char *name = manifest_name(&update->held->names, index);
    return (row->is_aliased || row->is_overlapped) &&
           !(update->applies && selection_takes(&update->into->selection, name));
}

static void note_written(const held_update *update, held_tensor *row) {
    const binding *bound = &update->into->binding;
    row->bind = update->into->binds;
    row->has_digest = true;
    row->digest = 0;
    FOR_PARTS(part, bound, row->destination) {
        const destination_state *memory = binding_destination_state(bound, part);
        bool has_bytes = bound->list.described.entries[part].bytes > 0;
        row->has_digest &= memory->has_digest || !has_bytes;
        row->digest += has_bytes ? memory->digest : 0;
    }
}

wsync_status held_tensors_record(const held_update *update, wsync_error *error) {
    held_tensors *self = update->held;
    if (!is_as_recorded(update)) {
        self->recorded.manifest = 0;
        TRY((update->from->offer.partial ? list_partial : list_full)(self, update->from->tensors,
                                                                     error));
        for (uint32_t i = 0; i < self->names.count; i++) {
            held_tensor *row = &self->rows[i];
            row->destination = NO_TENSOR;
            if (row->sent_as != NO_TENSOR || self->rows[row->tie].tie_sent_as != NO_TENSOR) {
                describe(update, i);
            } else if (may_be_overwritten(update, i)) {
                row->bind = 0;
                row->is_taken &= row->has_digest;
            }
        }
        self->recorded = basis_of(update);
    }
    for (held_tensor *row = self->rows; row < self->rows + self->names.count; row++) {
        if (row->destination != NO_TENSOR) {
            note_written(update, row);
        } else if (row->sent_as != NO_TENSOR) {
            row->has_digest = false;
        }
    }
    return WSYNC_OK;
}

void held_tensors_note_digest(const held_update *update, uint32_t tensor, uint64_t digest) {
    held_tensors *self = update->held;
    uint32_t index =
        update->from->offer.partial
            ? manifest_find(&self->names, manifest_name_span(update->from->tensors, tensor))
            : tensor;
    self->rows[index].has_digest = true;
    self->rows[index].digest = digest;
}

#include "consumer/atomic/spare_source.h"

#include <stdlib.h>

/* Finds where the device of `reading`, a destination or a tensor to load, can read the piece. */
static wsync_status find_piece(spare_source *self, uint32_t piece, const wsync_view *reading,
                               wsync_error *error) {
    uint32_t *entry = &self->list.held[piece];
    TRY(spare_find(self->spare, reading, self->list.pieces.entries[piece].dtype, entry, error));
    wsync_view held = spare_view(self->spare, *entry);
    self->addresses[piece] = held.data;
    if (held.device == reading->device) {
        return WSYNC_OK;
    }
    self->source.can_lend = false;
    if (reading->device == WSYNC_CPU) {
        self->addresses[piece] = NULL;
        self->fetches = true;
        return WSYNC_OK;
    }
    TRY(spare_pin(self->spare, reading->device, error));
    self->addresses[piece] = spare_mapped(self->spare, *entry);
    return WSYNC_OK;
}

static wsync_status find_pieces(spare_source *self, const manifest *tensors, const want_list *wants,
                                const input_needs *needs, wsync_error *error) {
    if (!array_reserve((void *)&self->addresses, &self->address_capacity, wants->count,
                       sizeof(char *))) {
        return error_no_memory(error);
    }
    manifest_clear(&self->list.pieces);
    self->fetches = false;
    self->source = (input_source){.pieces = &self->list.pieces, .can_lend = true};
    const manifest *entries = &self->spare->layout.described;
    uint32_t guess = NO_TENSOR;
    for (uint32_t i = 0; i < wants->count; i++) {
        const want_use *use = &wants->uses[i];
        /* A mirror has a name's shards in the order of its destinations, which saves a search. */
        bool follows = guess != NO_TENSOR && use[-1].tensor == use->tensor;
        guess = follows ? entries->entries[guess].next_part
                        : manifest_find(entries, manifest_name_span(tensors, use->tensor));
        TRY(piece_list_add(&self->list, tensors, use->tensor, wants->wants[i].part, guess, i,
                           error));
        wsync_view loaded = manifest_view(tensors, use->tensor);
        loaded.device = needs->device;
        const wsync_view *reading =
            needs->destinations != NULL ? &needs->destinations[use->destination] : &loaded;
        TRY(self->list.pieces.entries[i].bytes > 0 ? find_piece(self, i, reading, error)
                                                   : WSYNC_OK);
    }
    self->source.layout = self->fetches ? 0 : self->spare->layouts + 1;
    return WSYNC_OK;
}

wsync_status spare_source_open(spare_source *self, spare *copy, const manifest *tensors,
                               const want_list *wants, const input_needs *needs,
                               wsync_error *error) {
    self->spare = copy;
    self->next_piece = 0;
    if (self->wants == wants->generation && self->layouts == copy->layouts &&
        self->device == needs->device) {
        return WSYNC_OK;
    }
    self->wants = 0;
    TRY(find_pieces(self, tensors, wants, needs, error));
    self->wants = wants->generation;
    self->layouts = copy->layouts;
    self->device = needs->device;
    return WSYNC_OK;
}

static wsync_status fetch(spare_source *self, plan_runner *runner, uint32_t entry,
                          wsync_error *error) {
    wsync_view held = spare_view(self->spare, entry);
    uint64_t bytes = self->spare->layout.described.entries[entry].bytes;
    if (self->fetched.size < bytes) {
        block_free(&self->fetched);
        TRY(block_allocate(&self->fetched, WSYNC_CPU, bytes, error));
    }
    plan_runner_follow_caller(runner);
    TRY(device_ops_of(held.device)
            ->copy(held.device, self->fetched.data, held.data, bytes, runner->stream, error));
    return plan_runner_drain(runner, error);
}

wsync_status spare_source_next(spare_source *self, plan_runner *runner, input_chunk *chunk,
                               wsync_error *error) {
    const manifest *pieces = &self->list.pieces;
    size_t piece = self->next_piece;
    self->next_piece = self->fetches ? piece + 1 : pieces->count;
    *chunk = (input_chunk){.range = {0, pieces->payload_bytes}, .is_end = piece >= pieces->count};
    if (chunk->is_end || !self->fetches) {
        return WSYNC_OK;
    }
    chunk->range = payload_range_of(&pieces->entries[piece]);
    return pieces->entries[piece].bytes > 0 && self->addresses[piece] == NULL
               ? fetch(self, runner, self->list.held[piece], error)
               : WSYNC_OK;
}

plan_side spare_source_locate(const spare_source *self, uint32_t piece) {
    const manifest *entries = &self->spare->layout.described;
    uint32_t entry = self->list.held[piece];
    char *address = self->addresses[piece] != NULL ? self->addresses[piece] : self->fetched.data;
    return (plan_side){.address = (uintptr_t)address,
                       .dtype = entries->entries[entry].dtype,
                       .covers = manifest_region(entries, entry)};
}

void spare_source_free_memory(spare_source *self) {
    piece_list_destroy(&self->list);
    free((void *)self->addresses);
    block_free(&self->fetched);
    *self = (spare_source){0};
}

#include "consumer/output/scratch.h"

#include <stdlib.h>

#include "common/base/memory.h"

void scratch_start(scratch *self, wsync_device device) {
    if (device != self->device) {
        scratch_destroy(self);
        self->device = device;
        return;
    }
    for (size_t i = 0; i < self->count; i++) {
        self->blocks[i].held_until = 0;
    }
}

/* The smallest free block that is large enough, else the largest free one, else NULL. */
static scratch_block *find_free(scratch *self, uint64_t size, size_t returned) {
    scratch_block *best = NULL;
    for (scratch_block *block = self->blocks; block < self->blocks + self->count; block++) {
        if (block->held_until > returned) {
            continue;
        }
        if (best == NULL ||
            (best->memory.size < size
                 ? block->memory.size > best->memory.size
                 : block->memory.size >= size && block->memory.size < best->memory.size)) {
            best = block;
        }
    }
    return best;
}

wsync_status scratch_take(scratch *self, uint64_t size, size_t returned, size_t held_until,
                          char **memory, wsync_error *error) {
    scratch_block *block = self->count > 0 ? find_free(self, size, returned) : NULL;
    if (block == NULL) {
        if (!array_reserve(&self->blocks, &self->capacity, self->count + 1, sizeof(*block))) {
            return error_no_memory(error);
        }
        block = &self->blocks[self->count++];
        *block = (scratch_block){0};
    }
    if (block->memory.size < size) {
        block_free(&block->memory);
        TRY(block_allocate(&block->memory, self->device, size, error));
    }
    block->held_until = held_until;
    *memory = block->memory.data;
    return WSYNC_OK;
}

void scratch_destroy(scratch *self) {
    for (size_t i = 0; i < self->count; i++) {
        block_free(&self->blocks[i].memory);
    }
    free(self->blocks);
    *self = (scratch){0};
}

#include "consumer/output/scratch.h"

#include <stdlib.h>

#include "common/base/memory.h"

#define ALIGNMENT 256

/* The host device's own memory is made for sharing, and a host has only some thousands of those. */
static wsync_status allocate(const scratch *self, scratch_block *block, uint64_t size,
                             wsync_error *error) {
    void *memory = NULL;
    size = round_up(size, ALIGNMENT);
    if (self->device != WSYNC_CPU) {
        TRY(device_ops_of(self->device)->allocate(self->device, size, &memory, error));
    } else if ((memory = aligned_alloc(ALIGNMENT, size)) == NULL) {
        return error_no_memory(error);
    }
    block->memory = memory;
    block->size = size;
    return WSYNC_OK;
}

/* Freeing a GPU's memory waits for the work that reads it. */
static void release(const scratch *self, scratch_block *block) {
    if (self->device == WSYNC_CPU) {
        free(block->memory);
    } else if (block->memory != NULL) {
        device_ops_of(self->device)->release(self->device, block->memory);
    }
    *block = (scratch_block){0};
}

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
        if (best == NULL || (best->size < size ? block->size > best->size
                                               : block->size >= size && block->size < best->size)) {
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
    if (block->size < size) {
        release(self, block);
        TRY(allocate(self, block, size, error));
    }
    block->held_until = held_until;
    *memory = block->memory;
    return WSYNC_OK;
}

void scratch_destroy(scratch *self) {
    for (size_t i = 0; i < self->count; i++) {
        release(self, &self->blocks[i]);
    }
    free(self->blocks);
    *self = (scratch){0};
}

#include "common/memory/arena.h"

#include <stdlib.h>

#include "common/base/memory.h"

/* With no total known, each block doubles the memory, between these two sizes. */
#define SMALLEST_BLOCK (UINT64_C(1) << 20)
#define LARGEST_BLOCK (UINT64_C(256) << 20)

static void free_from(arena *self, size_t first) {
    for (; self->count > first; self->changes++) {
        block_free(&self->blocks[--self->count]);
    }
}

static wsync_status add_block(arena *self, uint64_t size, wsync_error *error) {
    if (!array_reserve(&self->blocks, &self->capacity, self->count + 1, sizeof(memory_block))) {
        return error_no_memory(error);
    }
    TRY(block_allocate(&self->blocks[self->count], self->device, size, error));
    self->count++;
    self->changes++;
    return WSYNC_OK;
}

void arena_rewind(arena *self, wsync_device device) {
    if (device != self->device) {
        free_from(self, 0);
        self->device = device;
    }
    self->used = 0;
    self->filled = self->taken = 0;
}

wsync_status arena_reserve(arena *self, uint64_t size, wsync_error *error) {
    bool suits = size > 0 && self->count > 0 && self->blocks[0].size >= size &&
                 self->blocks[0].size - size <= SMALLEST_BLOCK;
    free_from(self, suits ? 1 : 0);
    return suits || size == 0 ? WSYNC_OK : add_block(self, size, error);
}

wsync_status arena_take(arena *self, uint64_t size, char **memory, wsync_error *error) {
    size = round_up(size, ARENA_ALIGNMENT);
    if (self->used == 0 || self->blocks[self->used - 1].size - self->filled < size) {
        if (self->used == self->count || self->blocks[self->used].size < size) {
            uint64_t usual = LARGER(SMALLER(self->taken, LARGEST_BLOCK), SMALLEST_BLOCK);
            free_from(self, self->used);
            /* Tensors of one size tend to follow each other. */
            TRY(add_block(self, LARGER(usual / size, 1) * size, error));
        }
        self->used++;
        self->filled = 0;
    }
    *memory = self->blocks[self->used - 1].data + self->filled;
    self->filled += size;
    self->taken += size;
    return WSYNC_OK;
}

void arena_trim(arena *self) {
    free_from(self, self->used);
}

wsync_status arena_pin(arena *self, wsync_device gpu, wsync_error *error) {
    for (size_t i = 0; i < self->count; i++) {
        TRY(block_pin(&self->blocks[i], gpu, error));
    }
    return WSYNC_OK;
}

char *arena_mapped(const arena *self, const char *memory) {
    const memory_block *block = self->blocks;
    while ((uintptr_t)memory - (uintptr_t)block->data >= block->size) {
        block++;
    }
    return block->mapped + (memory - block->data);
}

void arena_release(arena *self) {
    free_from(self, 0);
    free(self->blocks);
    *self = (arena){.changes = self->changes};
}

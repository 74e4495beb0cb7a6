#include "producer/send/delta_base_store.h"

#include <stdlib.h>
#include <sys/mman.h>

#define LEAST_SLAB_BYTES (UINT64_C(16) << 20)

void delta_base_store_start(delta_base_store *self) {
    self->noted = 0;
    self->alike_until = UINT64_MAX;
}

static uint64_t mix(uint64_t hash, uint64_t number) {
    hash = (hash ^ number) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 32;
}

static uint64_t print_of(const manifest *stream, size_t index) {
    const manifest_entry *entry = &stream->entries[index];
    span name = {entry->name_size > 0 ? manifest_name(stream, index) : "", entry->name_size};
    uint64_t hash = mix(mix(mix(span_hash(name), entry->dtype), entry->holder), entry->offset);
    for (int axis = 0; axis < entry->ndim; axis++) {
        hash = mix(hash, (uint64_t)manifest_shape(stream, index)[axis]);
    }
    return hash;
}

wsync_status delta_base_store_note(delta_base_store *self, const manifest *stream,
                                   wsync_error *error) {
    if (!array_reserve(&self->prints, &self->print_capacity, stream->count, sizeof(uint64_t))) {
        return error_no_memory(error);
    }
    for (; self->noted < stream->count; self->noted++) {
        uint64_t print = print_of(stream, self->noted);
        if (self->noted >= self->print_count || self->prints[self->noted] != print) {
            self->alike_until = SMALLER(self->alike_until, stream->entries[self->noted].offset);
        }
        self->prints[self->noted] = print;
    }
    return WSYNC_OK;
}

void delta_base_store_finish(delta_base_store *self) {
    self->print_count = self->noted;
}

static uint64_t chunks_in_slab(const delta_base_store *self) {
    return LARGER(LEAST_SLAB_BYTES / self->chunk_stride, 1);
}

/* The host device's memory is for sharing, and the system limits how much there is of that. */
static wsync_status allocate(const delta_base_store *self, void **slab, wsync_error *error) {
    uint64_t size = chunks_in_slab(self) * self->chunk_stride;
    if (self->place != WSYNC_CPU) {
        return device_ops_of(self->place)->allocate(self->place, size, slab, error);
    }
    *slab = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*slab == MAP_FAILED) {
        return error_no_memory(error);
    }
    /* A data loader's workers would otherwise keep the old version of every page. */
    (void)madvise(*slab, size, MADV_DONTFORK);
    (void)madvise(*slab, size, MADV_HUGEPAGE);
    return WSYNC_OK;
}

wsync_status delta_base_store_chunk(delta_base_store *self, uint64_t chunk, char **data,
                                    wsync_error *error) {
    uint64_t slab = chunk / chunks_in_slab(self);
    if (!array_reserve((void *)&self->slabs, &self->slab_capacity, slab + 1, sizeof(char *))) {
        return error_no_memory(error);
    }
    while (self->slab_count <= slab) {
        void *memory = NULL;
        wsync_status status = allocate(self, &memory, error);
        if (status != WSYNC_OK) {
            error_add_context(error, "no room on %s for the base of deltas (see delta_device)",
                              device_name(self->place).text);
            return status;
        }
        self->slabs[self->slab_count++] = memory;
    }
    *data = self->slabs[slab] + chunk % chunks_in_slab(self) * self->chunk_stride;
    return WSYNC_OK;
}

void delta_base_store_destroy(delta_base_store *self) {
    for (size_t i = 0; i < self->slab_count; i++) {
        if (self->place != WSYNC_CPU) {
            device_ops_of(self->place)->release(self->place, self->slabs[i]);
        } else {
            (void)munmap(self->slabs[i], chunks_in_slab(self) * self->chunk_stride);
        }
    }
    free((void *)self->slabs);
    free(self->prints);
}

#include "producer/send/delta_base.h"

#include <stdlib.h>

#include "common/delta/delta.h"
#include "common/delta/delta_buffer.h"

/* The base grows by slabs, since the size of a payload that nobody listed is known only at its end.
 */
#define LEAST_SLAB_BYTES (UINT64_C(16) << 20)

/* A walk over the chunks of one update. */
typedef struct pass {
    size_t cursor;
    delta_layout layout;
} pass;

struct delta_base {
    chunk_ring *ring;
    plan_runner *runner;
    wsync_device place;
    update_range updates;
    memory_block *slabs;
    size_t slab_count;
    size_t slab_capacity;

    uint64_t *entry_hashes; /* of each entry's name, dtype, shape and place in the payload */
    size_t hash_count;
    size_t hash_capacity;
    size_t hashed;        /* entries of the new payload, whose hashes have replaced the old ones */
    uint64_t alike_until; /* where the first entry that differs lies; UINT64_MAX if none does */

    chunk_ring pack_target; /* on a GPU */
    shared_buffer deltas;
    delta_buffer rooms[SETTINGS_MAX_SLOTS]; /* on a GPU the counts of each slot, else only one */
    delta_codec codec;

    delta_base_terms terms;
    pass closing;
    pass encoding;
    uint64_t *totals; /* of the bytes sent, after each chunk that has been encoded */
    size_t encoded;
    size_t total_capacity;
    bool has_deltas;
};

static bool is_on_gpu(const delta_base *self) {
    return self->place != WSYNC_CPU;
}

/* Work on one stream runs in order, so one slot is enough. */
static wsync_status open_pack_target(delta_base *self, wsync_error *error) {
    TRY(ring_init(&self->pack_target, self->place, self->ring->chunk_bytes, 1, error));
    return ring_allocate(&self->pack_target, error);
}

wsync_status delta_base_create(delta_base **made, chunk_ring *ring, plan_runner *runner,
                               wsync_device place, wsync_error *error) {
    delta_base *self = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    self->ring = ring;
    self->runner = runner;
    self->place = place;
    wsync_status status =
        shared_buffer_create(&self->deltas, WSYNC_CPU, ring->slot_stride * ring->slots, error);
    if (status == WSYNC_OK && is_on_gpu(self)) {
        status = open_pack_target(self, error);
    }
    if (status != WSYNC_OK) {
        error_add_context(error, "cannot make room for deltas");
        delta_base_destroy(self);
        return status;
    }
    *made = self;
    return WSYNC_OK;
}

void delta_base_destroy(delta_base *self) {
    if (self == NULL) {
        return;
    }
    for (size_t i = 0; i < self->slab_count; i++) {
        block_free(&self->slabs[i]);
    }
    free(self->slabs);
    free(self->entry_hashes);
    ring_close(&self->pack_target);
    shared_buffer_close(&self->deltas);
    for (size_t i = 0; i < COUNT_OF(self->rooms); i++) {
        delta_buffer_destroy(&self->rooms[i]);
    }
    delta_codec_destroy(&self->codec);
    delta_layout_destroy(&self->closing.layout);
    delta_layout_destroy(&self->encoding.layout);
    free(self->totals);
    free(self);
}

const update_range *delta_base_updates(const delta_base *self) {
    return &self->updates;
}

chunk_ring *delta_base_pack_target(delta_base *self) {
    return is_on_gpu(self) ? &self->pack_target : self->ring;
}

void delta_base_start(delta_base *self, delta_base_terms terms) {
    self->terms = terms;
    self->closing.cursor = self->encoding.cursor = self->encoded = 0;
    self->has_deltas = false;
    self->hashed = 0;
    self->alike_until = UINT64_MAX;
}

static byte_range range_of(const delta_base *self, uint64_t chunk) {
    return ring_chunk_range(self->ring, chunk, self->terms.payload->payload_bytes);
}

static bool is_compared(const delta_base *self, byte_range range) {
    return self->terms.makes_deltas && range.end <= self->alike_until;
}

static uint64_t hash_entry(const manifest *payload, size_t index) {
    const manifest_entry *entry = &payload->entries[index];
    uint64_t hash = span_hash(manifest_name_span(payload, index));
    hash =
        hash_mix(hash_mix(hash ^ ((uint64_t)entry->dtype << 32 | entry->original)) ^ entry->offset);
    for (int axis = 0; axis < entry->ndim; axis++) {
        hash = hash_mix(hash ^ (uint64_t)manifest_shape(payload, index)[axis]);
    }
    return hash;
}

/* A chunk is compared only while all entries up to its end are those of the base. */
static wsync_status hash_new_entries(delta_base *self, wsync_error *error) {
    const manifest *payload = self->terms.payload;
    if (!array_reserve(&self->entry_hashes, &self->hash_capacity, payload->count,
                       sizeof(uint64_t))) {
        return error_no_memory(error);
    }
    for (; self->hashed < payload->count; self->hashed++) {
        uint64_t hash = hash_entry(payload, self->hashed);
        if (self->hashed >= self->hash_count || self->entry_hashes[self->hashed] != hash) {
            self->alike_until = SMALLER(self->alike_until, payload->entries[self->hashed].offset);
        }
        self->entry_hashes[self->hashed] = hash;
    }
    return WSYNC_OK;
}

static uint64_t chunks_in_slab(const delta_base *self) {
    return LARGER(LEAST_SLAB_BYTES / self->ring->slot_stride, 1);
}

static char *base_of(const delta_base *self, uint64_t chunk) {
    return self->slabs[chunk / chunks_in_slab(self)].data +
           chunk % chunks_in_slab(self) * self->ring->slot_stride;
}

/* Chunks come in order, so one more slab is enough. */
static wsync_status make_room(delta_base *self, uint64_t chunk, wsync_error *error) {
    if (chunk / chunks_in_slab(self) < self->slab_count) {
        return WSYNC_OK;
    }
    if (!array_reserve(&self->slabs, &self->slab_capacity, self->slab_count + 1,
                       sizeof(memory_block))) {
        return error_no_memory(error);
    }
    wsync_status status = block_allocate(&self->slabs[self->slab_count], self->place,
                                         chunks_in_slab(self) * self->ring->slot_stride, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "no room on %s for the base of deltas (see delta_device)",
                          device_name(self->place).text);
    }
    self->slab_count += status == WSYNC_OK;
    return status;
}

static wsync_status search_on_gpu(delta_base *self, uint64_t chunk, char *base, uint64_t slot,
                                  wsync_error *error) {
    const delta_layout *layout = &self->closing.layout;
    delta_buffer *room = &self->rooms[chunk % self->ring->slots];
    TRY(delta_layout_build(&self->closing.layout, self->terms.payload, &self->closing.cursor,
                           range_of(self, chunk), error));
    TRY(delta_buffer_reserve(room, self->place, layout->tiles, 0, error));
    delta_search search = {layout->runs, layout->count, self->pack_target.buffer.data, base,
                           (delta_changes){room->on_gpu.counts, (char *)slot}};
    return device_gpus()->find_changes(self->place, &search, self->runner->stream, error);
}

wsync_status delta_base_close_chunk(delta_base *self, uint64_t chunk, wsync_error *error) {
    self->updates = (update_range){0};
    TRY(hash_new_entries(self, error));
    TRY(make_room(self, chunk, error));
    char *base = base_of(self, chunk);
    if (!is_on_gpu(self)) {
        return WSYNC_OK;
    }
    wsync_device gpu = self->place;
    byte_range range = range_of(self, chunk);
    uint64_t slot = 0;
    TRY(ring_slot_on_gpu(self->ring, chunk, gpu, &slot, error));
    plan_runner_follow_caller(self->runner);
    if (is_compared(self, range)) {
        return search_on_gpu(self, chunk, base, slot, error);
    }
    const device_ops *ops = device_ops_of(gpu);
    const void *fresh = self->pack_target.buffer.data;
    TRY(ops->copy(gpu, base, fresh, range.end - range.begin, self->runner->stream, error));
    return ops->copy(gpu, ring_slot(self->ring, chunk), fresh, range.end - range.begin,
                     self->runner->stream, error);
}

/* Unlike memcpy, this shares out the page faults of a new base. */
static wsync_status copy_on_host(delta_base *self, char *target, const char *source, uint64_t size,
                                 wsync_error *error) {
    copy_box box = {.source = (uintptr_t)source,
                    .target = (uintptr_t)target,
                    .store = true,
                    .source_digest = COPY_NO_DIGEST,
                    .target_digest = COPY_NO_DIGEST,
                    .ndim = 1,
                    .shape = {(int64_t)size},
                    .source_strides = {1},
                    .target_strides = {1},
                    .position_strides = {1}};
    copy_table table = {0};
    bool added = copy_table_add(&table, &box);
    if (added) {
        copy_on_cpu(&(copy_launch){.table = &table, .batch = copy_table_cut(&table)},
                    self->runner->pool);
    }
    copy_table_destroy(&table);
    return added ? WSYNC_OK : error_no_memory(error);
}

static wsync_status make_delta(delta_base *self, uint64_t chunk, char *base, outgoing_chunk *delta,
                               wsync_error *error) {
    const delta_layout *layout = &self->encoding.layout;
    byte_range range = range_of(self, chunk);
    uint64_t size = range.end - range.begin;
    char *slot = ring_slot(self->ring, chunk);
    TRY(delta_layout_build(&self->encoding.layout, self->terms.payload, &self->encoding.cursor,
                           range, error));
    delta_changes found = {self->rooms[chunk % self->ring->slots].on_host.counts, slot};
    if (!is_on_gpu(self)) {
        TRY(delta_buffer_reserve(self->rooms, WSYNC_CPU, layout->tiles, size, error));
        found = self->rooms->on_host;
        delta_find_on_cpu(&(delta_search){layout->runs, layout->count, slot, base, found},
                          self->runner->pool);
    }
    /* A delta that saves less than a sixteenth is not worth the consumer's time. */
    TRY(delta_encode(&self->codec, layout, found, self->runner->pool, delta->data, size - size / 16,
                     &delta->size, error));
    if (!is_on_gpu(self) || (delta->size > 0 && !self->terms.keeps_chunks)) {
        return WSYNC_OK;
    }
    /* The slot has only the changes, and the base now has the whole chunk. */
    plan_runner_follow_caller(self->runner);
    TRY(device_gpus()->ops.copy(self->place, slot, base, size, self->runner->stream, error));
    return plan_runner_drain(self->runner, error);
}

wsync_status delta_base_encode(delta_base *self, uint64_t chunk, outgoing_chunk *delta,
                               wsync_error *error) {
    if (!array_reserve(&self->totals, &self->total_capacity, chunk + 1, sizeof(*self->totals))) {
        return error_no_memory(error);
    }
    const chunk_ring *ring = self->ring;
    byte_range range = range_of(self, chunk);
    uint64_t size = range.end - range.begin;
    *delta = (outgoing_chunk){.index = chunk,
                              .ring = &self->deltas,
                              .data = (char *)self->deltas.data +
                                      chunk % ring->slots * ring->slot_stride,
                              .ring_bytes = ring->chunk_bytes * ring->slots};
    if (is_compared(self, range)) {
        TRY(make_delta(self, chunk, base_of(self, chunk), delta, error));
    } else if (!is_on_gpu(self)) {
        TRY(copy_on_host(self, base_of(self, chunk), ring_slot(ring, chunk), size, error));
    }
    self->has_deltas |= delta->size > 0;
    self->totals[chunk] = delta_base_bytes_in(self, chunk) + (delta->size > 0 ? delta->size : size);
    self->encoded = chunk + 1;
    return WSYNC_OK;
}

wsync_status delta_base_finish(delta_base *self, wsync_error *error) {
    self->updates = (update_range){0};
    TRY(hash_new_entries(self, error));
    self->hash_count = self->hashed;
    self->updates = self->terms.updates;
    return WSYNC_OK;
}

uint64_t delta_base_bytes_in(const delta_base *self, uint64_t chunks) {
    chunks = SMALLER(chunks, self->encoded);
    return chunks > 0 ? self->totals[chunks - 1] : 0;
}

const char *delta_base_why_whole(const delta_base *self) {
    if (self->encoded == 0 || self->has_deltas) {
        return NULL;
    }
    return self->alike_until != UINT64_MAX
               ? "the tensors' names, dtypes or shapes are not those of the last update"
               : "too much changed";
}

#include "producer/send/delta_base.h"

#include <stdlib.h>

#include "common/delta/delta.h"
#include "common/delta/delta_buffer.h"
#include "producer/send/delta_base_store.h"

/* A walk over the chunks of one update. */
typedef struct pass {
    size_t cursor;
    delta_layout layout;
} pass;

struct delta_base {
    chunk_ring *ring;
    plan_runner *packer;
    delta_base_store store;
    uint64_t first_update;
    uint64_t update; /* 0 if it holds none */

    chunk_ring pack_target; /* on a GPU */
    shared_buffer patches;
    delta_buffer rooms[SETTINGS_MAX_SLOTS]; /* on a GPU the counts of each slot, else only one */
    delta_codec codec;

    delta_base_terms terms;
    pass sealing;
    pass taking;
    uint64_t delta_sizes[SETTINGS_MAX_SLOTS];
    uint64_t *totals; /* of the bytes sent, after each chunk taken */
    size_t taken;
    size_t total_capacity;
    bool has_patched;
};

static bool is_on_gpu(const delta_base *self) {
    return self->store.place != WSYNC_CPU;
}

/* Work on one stream runs in order, so one slot is enough. */
static wsync_status open_pack_target(delta_base *self, wsync_error *error) {
    TRY(ring_init(&self->pack_target, self->store.place, self->ring->chunk_bytes, 1, error));
    return ring_allocate(&self->pack_target, error);
}

wsync_status delta_base_create(delta_base **made, chunk_ring *ring, plan_runner *packer,
                               wsync_device place, wsync_error *error) {
    delta_base *self = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    self->ring = ring;
    self->packer = packer;
    self->store = (delta_base_store){.place = place, .chunk_stride = ring->slot_stride};
    wsync_status status =
        shared_buffer_create(&self->patches, WSYNC_CPU, ring->slot_stride * ring->slots, error);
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
    delta_base_store_destroy(&self->store);
    ring_close(&self->pack_target);
    shared_buffer_close(&self->patches);
    for (size_t i = 0; i < COUNT_OF(self->rooms); i++) {
        delta_buffer_destroy(&self->rooms[i]);
    }
    delta_codec_destroy(&self->codec);
    delta_layout_destroy(&self->sealing.layout);
    delta_layout_destroy(&self->taking.layout);
    free(self->totals);
    free(self);
}

bool delta_base_is_empty(const delta_base *self) {
    return self->update == 0;
}

bool delta_base_holds(const delta_base *self, uint64_t update) {
    return !delta_base_is_empty(self) && self->first_update <= update && update <= self->update;
}

chunk_ring *delta_base_pack_target(delta_base *self) {
    return is_on_gpu(self) ? &self->pack_target : self->ring;
}

void delta_base_start(delta_base *self, delta_base_terms terms) {
    self->terms = terms;
    self->sealing.cursor = self->taking.cursor = self->taken = 0;
    self->has_patched = false;
    delta_base_store_start(&self->store);
}

static byte_range range_of(const delta_base *self, uint64_t chunk) {
    return ring_chunk_range(self->ring, chunk, self->terms.stream->payload_bytes);
}

static bool is_compared(const delta_base *self, byte_range range) {
    return self->terms.makes_patches && range.end <= self->store.alike_until;
}

static wsync_status search_on_gpu(delta_base *self, uint64_t chunk, char *base, uint64_t slot,
                                  wsync_error *error) {
    const delta_layout *layout = &self->sealing.layout;
    delta_buffer *room = &self->rooms[chunk % self->ring->slots];
    TRY(delta_layout_build(&self->sealing.layout, self->terms.stream, &self->sealing.cursor,
                           range_of(self, chunk), error));
    TRY(delta_buffer_reserve(room, self->store.place, layout->tiles, 0, error));
    delta_search search = {layout->runs, layout->count, self->pack_target.buffer.data, base,
                           (delta_changes){room->on_gpu.counts, (char *)slot}};
    return device_gpus()->find_changes(self->store.place, &search, self->packer->stream, error);
}

wsync_status delta_base_seal(delta_base *self, uint64_t chunk, wsync_error *error) {
    self->update = 0;
    char *base = NULL;
    TRY(delta_base_store_note(&self->store, self->terms.stream, error));
    TRY(delta_base_store_chunk(&self->store, chunk, &base, error));
    if (!is_on_gpu(self)) {
        return WSYNC_OK;
    }
    wsync_device gpu = self->store.place;
    byte_range range = range_of(self, chunk);
    uint64_t slot = 0;
    TRY(ring_slot_on_gpu(self->ring, chunk, gpu, &slot, error));
    plan_runner_follow_caller(self->packer);
    if (is_compared(self, range)) {
        return search_on_gpu(self, chunk, base, slot, error);
    }
    const device_ops *ops = device_ops_of(gpu);
    const void *fresh = self->pack_target.buffer.data;
    TRY(ops->copy(gpu, base, fresh, range.end - range.begin, self->packer->stream, error));
    return ops->copy(gpu, ring_slot(self->ring, chunk), fresh, range.end - range.begin,
                     self->packer->stream, error);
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
                    self->packer->pool);
    }
    copy_table_destroy(&table);
    return added ? WSYNC_OK : error_no_memory(error);
}

static wsync_status make_patch(delta_base *self, uint64_t chunk, char *base, char *slot,
                               wsync_error *error) {
    const delta_layout *layout = &self->taking.layout;
    byte_range range = range_of(self, chunk);
    uint64_t size = range.end - range.begin;
    uint64_t at = chunk % self->ring->slots;
    TRY(delta_layout_build(&self->taking.layout, self->terms.stream, &self->taking.cursor, range,
                           error));
    delta_changes found = {self->rooms[at].on_host.counts, slot};
    if (!is_on_gpu(self)) {
        TRY(delta_buffer_reserve(self->rooms, WSYNC_CPU, layout->tiles, size, error));
        found = self->rooms->on_host;
        delta_find_on_cpu(&(delta_search){layout->runs, layout->count, slot, base, found},
                          self->packer->pool);
    }
    /* A patch that saves less is not worth the consumer's time. */
    uint64_t room = size - size / 16;
    TRY(delta_encode(&self->codec, layout, found, self->packer->pool,
                     delta_base_patch(self, chunk).data, room, &self->delta_sizes[at], error));
    if (!is_on_gpu(self) || (self->delta_sizes[at] > 0 && !self->terms.keeps_chunks)) {
        return WSYNC_OK;
    }
    plan_runner_follow_caller(self->packer);
    TRY(device_gpus()->ops.copy(self->store.place, slot, base, size, self->packer->stream, error));
    return plan_runner_drain(self->packer, error);
}

wsync_status delta_base_take(delta_base *self, uint64_t chunk, wsync_error *error) {
    if (!array_reserve(&self->totals, &self->total_capacity, chunk + 1, sizeof(*self->totals))) {
        return error_no_memory(error);
    }
    byte_range range = range_of(self, chunk);
    uint64_t *delta_size = &self->delta_sizes[chunk % self->ring->slots];
    char *base = NULL;
    char *slot = ring_slot(self->ring, chunk);
    TRY(delta_base_store_chunk(&self->store, chunk, &base, error));
    *delta_size = 0;
    if (is_compared(self, range)) {
        TRY(make_patch(self, chunk, base, slot, error));
    } else if (!is_on_gpu(self)) {
        TRY(copy_on_host(self, base, slot, range.end - range.begin, error));
    }
    self->has_patched |= *delta_size > 0;
    self->totals[chunk] = delta_base_bytes_in(self, chunk) +
                          (*delta_size > 0 ? *delta_size : range.end - range.begin);
    self->taken = chunk + 1;
    return WSYNC_OK;
}

wsync_status delta_base_finish(delta_base *self, wsync_error *error) {
    self->update = 0;
    TRY(delta_base_store_note(&self->store, self->terms.stream, error));
    delta_base_store_finish(&self->store);
    self->first_update = self->terms.first_update;
    self->update = self->terms.update;
    return WSYNC_OK;
}

outgoing_chunk delta_base_patch(const delta_base *self, uint64_t chunk) {
    const chunk_ring *ring = self->ring;
    uint64_t at = chunk % ring->slots;
    return (outgoing_chunk){.index = chunk,
                            .ring = &self->patches,
                            .data = (char *)self->patches.data + at * ring->slot_stride,
                            .size = self->delta_sizes[at],
                            .ring_bytes = ring->chunk_bytes * ring->slots};
}

uint64_t delta_base_bytes_in(const delta_base *self, uint64_t chunks) {
    chunks = SMALLER(chunks, self->taken);
    return chunks > 0 ? self->totals[chunks - 1] : 0;
}

const char *delta_base_why_whole(const delta_base *self) {
    if (self->taken == 0 || self->has_patched) {
        return NULL;
    }
    return self->store.alike_until != UINT64_MAX
               ? "the tensors' names, dtypes or shapes are not those of the last update"
               : "too much changed";
}

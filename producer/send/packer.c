#include "producer/send/packer.h"

#include <stdlib.h>

#include "common/protocol/piece_codec.h"

wsync_status packer_assign(packer *self, transport_kind kind, const tensor_list *list, span wants,
                           wsync_error *error) {
    self->kind = kind;
    self->manifest_id = list->manifest_id;
    self->wants.size = 0;
    if (wants.size == 0) {
        return WSYNC_OK;
    }
    TRY(piece_list_decode(&self->pieces, &list->sent, wants, error));
    size_t count = self->pieces.pieces.count;
    if (!array_reserve(&self->oldest_needed, &self->needed_capacity, count + 1, sizeof(uint32_t)) ||
        !blob_assign(&self->wants, wants)) {
        return error_no_memory(error);
    }
    self->oldest_needed[count] = NO_TENSOR;
    for (size_t i = count; i-- > 0;) {
        self->oldest_needed[i] = SMALLER(self->pieces.held[i], self->oldest_needed[i + 1]);
    }
    return WSYNC_OK;
}

void packer_release(packer *self) {
    kept_plan_destroy(&self->plan);
    delta_base_destroy(self->delta_base);
    route_close(&self->route);
    plan_runner_release(&self->runner);
    chunk_fences_destroy(&self->fences);
    blob_destroy(&self->ticket);
    blob_destroy(&self->wants);
    piece_list_destroy(&self->pieces);
    free(self->oldest_needed);
    *self = (packer){.kind = self->kind, .runner = self->runner};
}

void packer_start(packer *self, const tensor_list *list, bool wants_digests) {
    bool is_mapped = self->route.mapping != NULL;
    self->was_read = true;
    self->has_digests = !is_mapped && (wants_digests || self->route.transport->needs_digests);
    self->readable = self->packed = 0;
    self->readable_pieces = self->cursor = self->entries_sent = 0;
    self->closed = is_mapped ? ring_chunk_count(NULL, list->sent.payload_bytes) : 0;
    self->is_finished = is_mapped;
    digests_reset(&self->runner.digests);
}

static chunk_ring *pack_target(packer *self) {
    return self->delta_base != NULL ? delta_base_pack_target(self->delta_base) : self->route.ring;
}

typedef struct planning {
    const packer *packer;
    const pack_source *source;
    plan *into;
} planning;

/* Digest number i is that of entry i of the payload, as it is sent. */
static wsync_status plan_entry(void *context, uint32_t entry, byte_range range,
                               wsync_error *error) {
    const planning *job = context;
    const tensor_list *list = job->source->list;
    const manifest *payload = packer_payload(job->packer, list);
    if (payload->entries[entry].original != entry) {
        return WSYNC_OK;
    }
    uint32_t held = job->packer->wants.size > 0 ? job->packer->pieces.held[entry] : entry;
    blocks touched;
    plan_copy copy = {.tensors = payload,
                      .tensor = entry,
                      .device = list->views[held].device,
                      .source = tensor_list_side(list, held, job->source->scales, &touched),
                      .target = plan_side_of_payload(&payload->entries[entry]),
                      .store = true,
                      .source_digest = COPY_NO_DIGEST,
                      .target_digest = job->packer->has_digests ? entry : COPY_NO_DIGEST};
    return plan_add(job->into, &copy, range, error);
}

/* Pieces are packed in their own order, so one whose entry has not come holds up all later ones. */
static uint64_t count_readable(packer *self, const pack_source *source) {
    const manifest *payload = packer_payload(self, source->list);
    if (source->is_complete || self->wants.size == 0) {
        return source->is_complete ? payload->payload_bytes : source->bytes;
    }
    size_t *count = &self->readable_pieces;
    while (*count < payload->count && self->pieces.held[*count] < source->entries) {
        ++*count;
    }
    return *count > 0 ? payload_range_of(&payload->entries[*count - 1]).end : 0;
}

wsync_status packer_prepare(packer *self, const pack_source *source, wsync_device gpu,
                            wsync_stream stream, wsync_error *error) {
    if (self->is_finished) {
        return WSYNC_OK;
    }
    const tensor_list *list = source->list;
    const manifest *payload = packer_payload(self, list);
    self->readable = count_readable(self, source);
    TRY(plan_runner_use(&self->runner, gpu, stream, error));
    TRY(digests_extend(&self->runner.digests, self->has_digests ? payload->count : 0, error));
    if (!list->has_data ||
        (self->plan.is_built && self->planned_list == list->id &&
         memcmp(&self->planned_scales, source->scales, sizeof(scale_tables)) == 0)) {
        return WSYNC_OK;
    }
    self->planned_list = list->id;
    self->planned_scales = *source->scales;
    return plan_runner_keep(&self->runner, &self->plan, pack_target(self), payload, plan_entry,
                            &(planning){self, source, &self->plan.plan}, error);
}

/* Tensors that all have their addresses from the start are packed by the kept plan. */
static wsync_status pack(packer *self, const pack_source *source, byte_range range,
                         wsync_error *error) {
    chunk_ring *target = pack_target(self);
    if (source->list->has_data) {
        device_trace_begin("weightsync pack");
        wsync_status status =
            plan_runner_replay(&self->runner, &self->plan, target, self->closed, error);
        device_trace_end();
        return status;
    }
    planning job = {self, source, plan_runner_start_once(&self->runner, target)};
    TRY(plan_visit(packer_payload(self, source->list), &self->cursor, range, plan_entry, &job,
                   error));
    return plan_runner_run_once(&self->runner, target, self->closed, error);
}

static wsync_status close_chunk(packer *self, wsync_error *error) {
    TRY(self->delta_base != NULL ? delta_base_close_chunk(self->delta_base, self->closed, error)
                                 : WSYNC_OK);
    return plan_runner_record_fence(&self->runner, &self->fences, self->closed++, error);
}

wsync_status packer_advance(packer *self, const pack_source *source, wsync_error *error) {
    uint64_t chunk_begin = self->closed * self->route.ring->chunk_bytes;
    uint64_t chunk_end = chunk_begin + self->route.ring->chunk_bytes;
    if (packer_is_behind(self)) {
        byte_range range = {self->packed, SMALLER(self->readable, chunk_end)};
        TRY(pack(self, source, range, error));
        self->packed = range.end;
    }
    bool may_grow = source->list->id == 0 && !source->is_complete;
    bool is_at_end = !may_grow && self->packed == packer_payload(self, source->list)->payload_bytes;
    if (self->packed == chunk_end || (is_at_end && self->packed > chunk_begin)) {
        TRY(close_chunk(self, error));
    }
    if (!is_at_end || !source->is_complete) {
        return WSYNC_OK;
    }
    TRY(plan_runner_fetch_digests(&self->runner, error));
    self->is_finished = true;
    return plan_runner_record_fence(&self->runner, &self->fences, self->closed, error);
}

wsync_status packer_is_ready(const packer *self, const pack_source *source, uint64_t chunk,
                             bool *is_ready, wsync_error *error) {
    return self->route.mapping != NULL ? chunk_fences_passed(&source->written, 0, is_ready, error)
                                       : chunk_fences_passed(&self->fences, chunk, is_ready, error);
}

span packer_digests(packer *self) {
    _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "digests travel little-endian");
    plan_runner_assume_drained(&self->runner);
    const digests *all = &self->runner.digests;
    return (span){(const char *)all->sums, all->count * sizeof(*all->sums)};
}

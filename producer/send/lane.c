#include "producer/send/lane.h"

void lane_release(lane *self) {
    kept_plan_destroy(&self->plan);
    delta_base_destroy(self->delta_base);
    self->delta_base = NULL;
    route_close(&self->route);
    plan_runner_release(&self->plan_runner);
    chunk_fences_destroy(&self->marks);
    blob_destroy(&self->ticket);
    blob_destroy(&self->wants);
    piece_list_destroy(&self->pieces);
    self->was_read = false;
}

void lane_start(lane *self, bool has_digests) {
    self->was_read = self->was_read || self->has_readers;
    self->has_digests = has_digests;
    self->sealed = 0;
    self->is_closed = false;
    self->last_mark = 0;
    self->entries_sent = 0;
    digests_reset(&self->plan_runner.digests);
}

/* Digest number i is that of entry i of the lane's stream, as it is sent. */
static plan_copy copy_of(const lane *self, const manifest *tensors, uint32_t tensor,
                         wsync_device device, plan_side from) {
    return (plan_copy){.tensors = tensors,
                       .tensor = tensor,
                       .device = device,
                       .source = from,
                       .target = plan_side_of_payload(&tensors->entries[tensor]),
                       .store = true,
                       .source_digest = COPY_NO_DIGEST,
                       .target_digest = self->has_digests ? tensor : COPY_NO_DIGEST};
}

static wsync_status make_room_for_digests(lane *self, const manifest *tensors, wsync_error *error) {
    return digests_extend(&self->plan_runner.digests, self->has_digests ? tensors->count : 0,
                          error);
}

static chunk_ring *pack_target_of(lane *self) {
    return self->delta_base != NULL ? delta_base_pack_target(self->delta_base) : self->route.ring;
}

typedef struct planning {
    lane *lane;
    const source *from;
    const manifest *stream;
} planning;

static wsync_status plan_entry(void *context, uint32_t entry, byte_range range,
                               wsync_error *error) {
    const planning *job = context;
    if (job->stream->entries[entry].holder != entry) {
        return WSYNC_OK;
    }
    uint32_t held = job->lane->wants.size > 0 ? job->lane->pieces.held[entry] : entry;
    blocks touched;
    plan_copy copy = copy_of(job->lane, job->stream, entry, job->from->views[held].device,
                             source_side(job->from, held, &touched));
    return plan_add(&job->lane->plan.plan, &copy, range, error);
}

wsync_status lane_plan(lane *self, const source *from, wsync_error *error) {
    planning job = {self, from, self->wants.size > 0 ? &self->pieces.pieces : &from->sent};
    TRY(make_room_for_digests(self, job.stream, error));
    if (self->plan.is_built && self->planned_source == from->id) {
        return WSYNC_OK;
    }
    self->planned_source = from->id;
    return plan_runner_keep(&self->plan_runner, &self->plan, pack_target_of(self), job.stream,
                            plan_entry, &job, error);
}

wsync_status lane_seal(lane *self, wsync_error *error) {
    TRY(self->delta_base != NULL ? delta_base_seal(self->delta_base, self->sealed, error)
                                 : WSYNC_OK);
    return plan_runner_record_fence(&self->plan_runner, &self->marks, self->sealed++, error);
}

wsync_status lane_replay(lane *self, wsync_error *error) {
    TRY(plan_runner_replay(&self->plan_runner, &self->plan, pack_target_of(self), self->sealed,
                           error));
    return lane_seal(self, error);
}

wsync_status lane_pack(lane *self, const manifest *tensors, uint32_t tensor, const wsync_view *view,
                       uint64_t scales, byte_range part, wsync_error *error) {
    TRY(make_room_for_digests(self, tensors, error));
    plan_copy copy = copy_of(self, tensors, tensor, view->device, plan_side_of_view(view));
    copy.source.fp8 = (plan_fp8){.scales = scales, .pass = FP8_ENCODE};
    TRY(plan_add(plan_runner_start_once(&self->plan_runner, pack_target_of(self)), &copy, part,
                 error));
    return plan_runner_run_once(&self->plan_runner, pack_target_of(self), self->sealed, error);
}

wsync_status lane_close(lane *self, const manifest *tensors, wsync_error *error) {
    TRY(make_room_for_digests(self, tensors, error));
    TRY(plan_runner_fetch_digests(&self->plan_runner, error));
    self->is_closed = true;
    self->last_mark = self->sealed;
    return plan_runner_record_fence(&self->plan_runner, &self->marks, self->last_mark, error);
}

span lane_digests(lane *self) {
    _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "digests travel little-endian");
    plan_runner_assume_drained(&self->plan_runner);
    const digests *all = &self->plan_runner.digests;
    return (span){(const char *)all->sums, all->count * sizeof(*all->sums)};
}

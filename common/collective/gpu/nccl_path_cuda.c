/* NCCL neither compares the ranks' calls nor times out. So the ranks compare their calls on the
 * host first, and a kernel counts a mark before and after each segment of a call. While the count
 * is odd NCCL is at work, and the link's monitor times it. */
#include "common/collective/gpu/nccl_path.h"

#include "common/collective/gpu/nccl_trust.h"
#include "common/device/cuda_context.h"

#define SCRATCH_BYTES (UINT64_C(16) << 20)
#define LARGEST_SEGMENT (UINT64_C(256) << 20)
/* How long NCCL may still run after a rank has gone. That rank may simply have finished, with its
 * last bytes still on their way. */
#define GRACE SECOND

typedef struct nccl_info {
    int version;
    nccl_id id;
} nccl_info;

static wsync_status check_wait(void *context, int64_t now, wsync_error *error) {
    nccl_path *self = context;
    TRY(link_check_wait(self->link, now, error));
    return link_check(self->link, !self->connected, error);
}

/* NCCL makes its connections at the first call, which should not be timed as a wait for a rank. */
static wsync_status warm_up(nccl_path *self, int64_t timeout, wsync_error *error) {
    const gpu_backend *gpus = device_gpus();
    nccl_call call = {NCCL_CALL_ALL_REDUCE, self->scratch,        self->scratch,
                      sizeof(int32_t),      .type = REDUCE_INT32, .fold = REDUCE_MAX};
    wsync_stream stream = NULL;
    TRY(gpus->stream_create(self->device, &stream, error));
    wsync_status status = nccl_queue(self->communicator, &call, 1, stream, error);
    if (status == WSYNC_OK) {
        status = device_wait_for_stream(self->device, stream, timeout,
                                        &self->link->event_loop.waiter, error);
    }
    gpus->stream_destroy(self->device, stream);
    return status;
}

static void check_progress(nccl_path *self, int64_t now) {
    group_link *link = self->link;
    uint32_t marks = self->status->marks;
    if (marks != self->marks) {
        self->marks = marks;
        self->marked_at = now;
    }
    int32_t gone = 0;
    while (atomic_load(&link->protocol.needs_check) && gone < link->ranks &&
           !link_is_gone(link, gone)) {
        gone++;
    }
    bool any_gone = gone < link->ranks && link_is_gone(link, gone);
    self->first_gone_at = any_gone && self->first_gone_at == 0 ? now : self->first_gone_at;
    int64_t timeout = link->rendezvous.values.timeout;
    wsync_error failure = WSYNC_ERROR_INIT;
    if (marks % 2 == 0) {
        return;
    }
    if (any_gone && now - LARGER(self->marked_at, self->first_gone_at) >= SMALLER(GRACE, timeout)) {
        link_protocol_explain(&link->protocol, gone, &failure);
    } else if (now - self->marked_at >= timeout) {
        error_write(&failure, WSYNC_ERR_TIMEOUT, "NCCL kept rank %d waiting for %g s",
                    (int)link->rank, clock_seconds(timeout));
    } else {
        return;
    }
    link_protocol_fail(&link->protocol, &failure);
}

static void monitor(void *context, int64_t now) {
    nccl_path *self = context;
    if (!link_is_gone(self->link, self->link->rank)) {
        check_progress(self, now);
    } else if (self->link->protocol.failure.status != WSYNC_OK) {
        nccl_abort(self->communicator);
    }
}

wsync_status nccl_path_open(nccl_path *self, rounds *shared, wsync_device device,
                            lane_status *pinned, bool named, wsync_error *error) {
    *self = (nccl_path){shared, shared->link, device, .status = pinned};
    group_link *link = self->link;
    const group_call call = {.kind = CALL_PREPARE};
    bool stays_on_host = false;
    TRY(nccl_trust_agree(shared, named, &stays_on_host, error));
    nccl_info own = {0};
    TRY(nccl_load(&own.version, error));
    void *scratch = NULL;
    TRY(device_ops_of(device)->allocate(device, SCRATCH_BYTES, &scratch, error));
    self->scratch = scratch;
    TRY(link->rank == 0 ? nccl_make_id(device, &own.id, error) : WSYNC_OK);
    TRY(rounds_share(self->rounds, &call, &own, sizeof own, error));
    nccl_info first;
    memcpy(&first, self->rounds->slots[0], sizeof first);
    if (own.version != first.version) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "rank %d has NCCL %d, but rank 0 has %d; all need the same",
                         (int)link->rank, own.version, first.version);
    }
    nccl_wait_limit limit = {nccl_time_to_connect(link->rendezvous.values.timeout), check_wait,
                             self};
    nccl_membership place = {
        .id = first.id, .rank = link->rank, .ranks = link->ranks, .stays_on_host = stays_on_host};
    wsync_status status = nccl_open(&self->communicator, self->device, &place, limit, error);
    if (self->communicator) {
        link_set_monitor(link, monitor, self);
    }
    TRY(status);
    TRY(warm_up(self, limit.timeout, error));
    self->connected = true;
    return rounds_wait_for_all(self->rounds, &call, 0, error);
}

void nccl_path_close(nccl_path *self) {
    nccl_close(self->communicator);
    device_ops_of(self->device)->release(self->device, self->scratch);
}

/* Whether the call has to go through the scratch memory. */
static bool needs_scratch(const gpu_call *queued) {
    const group_call *call = &queued->call;
    uintptr_t addresses = (uintptr_t)queued->input | (uintptr_t)queued->output;
    return call->kind == CALL_ALL_GATHER
               ? call->detail != call->size || call->size > LARGEST_SEGMENT
               : call->kind == CALL_ALL_REDUCE && addresses % (wsync_dtype_bits(call->dtype) / 8);
}

static wsync_status reduce_segment(nccl_path *self, const gpu_call *queued, uint64_t start,
                                   uint64_t size, wsync_error *error) {
    const device_ops *ops = device_ops_of(self->device);
    bool staged = needs_scratch(queued);
    const char *input = queued->input + start;
    char *output = queued->output + start;
    TRY(ops->copy(self->device, self->scratch, input, staged ? size : 0, queued->stream, error));
    nccl_call call = {NCCL_CALL_ALL_REDUCE, staged ? self->scratch : input,
                      staged ? self->scratch : output, size, .fold = call_operator(&queued->call)};
    call_reduce_type(queued->call.dtype, &call.type);
    TRY(nccl_queue(self->communicator, &call, 1, queued->stream, error));
    return ops->copy(self->device, output, self->scratch, staged ? size : 0, queued->stream, error);
}

static wsync_status gather_segment(nccl_path *self, const gpu_call *queued, uint64_t start,
                                   uint64_t size, wsync_error *error) {
    if (!needs_scratch(queued)) {
        nccl_call call = {NCCL_CALL_ALL_GATHER, queued->input, queued->output, .size = size};
        return nccl_queue(self->communicator, &call, 1, queued->stream, error);
    }
    uint64_t stride = round_up(size, LANE_PACK_BYTES);
    char *own = self->scratch + stride * (uint64_t)self->link->rank;
    TRY(device_ops_of(self->device)
            ->copy(self->device, own, queued->input + start, size, queued->stream, error));
    nccl_call call = {NCCL_CALL_ALL_GATHER, own, self->scratch, .size = stride};
    TRY(nccl_queue(self->communicator, &call, 1, queued->stream, error));
    lane_gather gather = gpu_gather_of(queued);
    return cuda_status(
        lanes_place(&gather, self->link->ranks, self->scratch, stride, start, size, queued->stream),
        self->device, "place the gathered rows", error);
}

static wsync_status run_segment(nccl_path *self, const gpu_call *queued, uint64_t start,
                                uint64_t size, wsync_error *error) {
    if (queued->call.kind == CALL_BROADCAST) {
        return nccl_broadcast(self->communicator, queued->output + start, size,
                              (int)queued->call.detail, queued->stream, error);
    }
    return queued->call.kind == CALL_ALL_GATHER ? gather_segment(self, queued, start, size, error)
                                                : reduce_segment(self, queued, start, size, error);
}

static uint64_t segment_size(const nccl_path *self, const gpu_call *queued, bool any_staged) {
    uint64_t sharers = queued->call.kind == CALL_ALL_GATHER ? (uint64_t)self->link->ranks : 1;
    return any_staged ? SCRATCH_BYTES / sharers / LANE_PACK_BYTES * LANE_PACK_BYTES
                      : LARGEST_SEGMENT;
}

static wsync_status mark(nccl_path *self, wsync_stream stream, wsync_error *error) {
    return cuda_status(lanes_mark((lane_status *)self->status, stream), self->device,
                       "mark a stream's progress", error);
}

wsync_status nccl_path_run(nccl_path *self, const gpu_call *queued, wsync_error *error) {
    /* All ranks must cut the call alike, so if one needs the scratch memory, all use its size. */
    char staged = (char)needs_scratch(queued);
    TRY(rounds_share(self->rounds, &queued->call, &staged, sizeof staged, error));
    bool any_staged = false;
    for (int32_t rank = 0; queued->call.kind != CALL_BROADCAST && rank < self->link->ranks;
         rank++) {
        any_staged = any_staged || self->rounds->slots[rank][0];
    }
    uint64_t most = segment_size(self, queued, any_staged);
    for (uint64_t start = 0; start < queued->call.size; start += most) {
        TRY(mark(self, queued->stream, error));
        TRY(run_segment(self, queued, start, SMALLER(most, queued->call.size - start), error));
        TRY(mark(self, queued->stream, error));
    }
    return WSYNC_OK;
}

/* Collectives by NCCL, which neither compares the ranks' calls nor gives up. So the ranks compare
 * them on the host first, and each piece of work lies between two marks that a watcher times. */
#include "common/collective/gpu/gpu_paths.h"
#include "common/collective/link_protocol.h"
#include "common/device/cuda_context.h"

#define SCRATCH_BYTES (UINT64_C(16) << 20)
#define LARGEST_PIECE (UINT64_C(256) << 20)
/* A rank may be gone because it has finished, while its last bytes are still on their way. */
#define GRACE SECOND

typedef struct invitation {
    int version;
    nccl_id id;
} invitation;

static wsync_status check_wait(void *context, int64_t now, wsync_error *error) {
    gpu_collectives *self = context;
    TRY(link_check_wait(self->link, now, error));
    return link_check(self->link, !self->nccl.connected, error);
}

static wsync_status get_ready(gpu_collectives *self, invitation *own, wsync_error *error) {
    TRY(nccl_load(&own->version, error));
    void *scratch = NULL;
    TRY(device_ops_of(self->device)->allocate(self->device, SCRATCH_BYTES, &scratch, error));
    self->nccl.scratch = scratch;
    return self->link->rank == 0 ? nccl_make_id(self->device, &own->id, error) : WSYNC_OK;
}

/* NCCL makes its connections at the first call, which should not be timed as a wait for a rank. */
static wsync_status warm_up(gpu_collectives *self, int64_t timeout, wsync_error *error) {
    const gpu_backend *gpus = device_gpus();
    nccl_path *path = &self->nccl;
    wsync_stream stream = NULL;
    TRY(gpus->stream_create(self->device, &stream, error));
    wsync_status status = nccl_all_reduce(path->communicator, path->scratch, path->scratch,
                                          sizeof(int32_t), REDUCE_INT32, REDUCE_MAX, stream, error);
    if (status == WSYNC_OK) {
        status = gpus->ops.fence_record(self->device, self->awaited, stream, error);
    }
    if (status == WSYNC_OK) {
        status = device_wait(self->device, self->awaited, timeout, &self->link->event_loop.waiter,
                             error);
    }
    gpus->stream_destroy(self->device, stream);
    return status;
}

wsync_status nccl_path_open(gpu_collectives *self, wsync_error *error) {
    group_link *link = self->link;
    const group_call call = {.kind = CALL_PREPARE};
    invitation own = {0};
    TRY(get_ready(self, &own, error));
    TRY(rounds_share(self->rounds, &call, &own, sizeof own, error));
    invitation first;
    memcpy(&first, self->rounds->slots[0], sizeof first);
    if (own.version != first.version) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "rank %d has NCCL %d, but rank 0 has %d; all need the same",
                         (int)link->rank, own.version, first.version);
    }
    nccl_patience patience = {nccl_time_to_connect(link->rendezvous.values.timeout), check_wait,
                              self};
    nccl_rank_slot rank_slot = {.id = first.id, .rank = link->rank, .ranks = link->ranks};
    wsync_status status =
        nccl_open(&self->nccl.communicator, self->device, &rank_slot, patience, error);
    if (self->nccl.communicator) {
        link_watch(link, nccl_path_watch, self);
    }
    TRY(status);
    TRY(warm_up(self, patience.timeout, error));
    self->nccl.connected = true;
    return rounds_meet(self->rounds, &call, 0, error);
}

void nccl_path_close(gpu_collectives *self) {
    nccl_close(self->nccl.communicator);
    device_ops_of(self->device)->release(self->device, self->nccl.scratch);
}

/* Whether the call has to go through the scratch memory. */
static bool needs_scratch(const gpu_call *queued) {
    const group_call *call = &queued->call;
    uintptr_t addresses = (uintptr_t)queued->input | (uintptr_t)queued->output;
    return call->kind == CALL_ALL_GATHER
               ? call->detail != call->size || call->size > LARGEST_PIECE
               : call->kind == CALL_ALL_REDUCE && addresses % (wsync_dtype_bits(call->dtype) / 8);
}

static wsync_status reduce_piece(gpu_collectives *self, const gpu_call *queued, uint64_t start,
                                 uint64_t size, wsync_error *error) {
    const device_ops *ops = device_ops_of(self->device);
    nccl_path *path = &self->nccl;
    reduce_type type = REDUCE_FLOAT32;
    call_reduce_type(queued->call.dtype, &type);
    bool staged = needs_scratch(queued);
    const char *input = queued->input + start;
    char *output = queued->output + start;
    TRY(ops->copy(self->device, path->scratch, input, staged ? size : 0, queued->stream, error));
    TRY(nccl_all_reduce(path->communicator, staged ? path->scratch : input,
                        staged ? path->scratch : output, size, type, call_operator(&queued->call),
                        queued->stream, error));
    return ops->copy(self->device, output, path->scratch, staged ? size : 0, queued->stream, error);
}

static wsync_status gather_piece(gpu_collectives *self, const gpu_call *queued, uint64_t start,
                                 uint64_t size, wsync_error *error) {
    nccl_path *path = &self->nccl;
    if (!needs_scratch(queued)) {
        return nccl_all_gather(path->communicator, queued->input, queued->output, size,
                               queued->stream, error);
    }
    uint64_t stride = round_up(size, LANE_PACK_BYTES);
    char *own = path->scratch + stride * (uint64_t)self->link->rank;
    TRY(device_ops_of(self->device)
            ->copy(self->device, own, queued->input + start, size, queued->stream, error));
    TRY(nccl_all_gather(path->communicator, own, path->scratch, stride, queued->stream, error));
    lane_gather gather = gpu_gather_of(queued);
    return cuda_status(
        lanes_place(&gather, self->link->ranks, path->scratch, stride, start, size, queued->stream),
        self->device, "place the gathered rows", error);
}

static wsync_status run_piece(gpu_collectives *self, const gpu_call *queued, uint64_t start,
                              uint64_t size, wsync_error *error) {
    if (queued->call.kind == CALL_BROADCAST) {
        return nccl_broadcast(self->nccl.communicator, queued->output + start, size,
                              (int)queued->call.detail, queued->stream, error);
    }
    return queued->call.kind == CALL_ALL_GATHER ? gather_piece(self, queued, start, size, error)
                                                : reduce_piece(self, queued, start, size, error);
}

static uint64_t piece_size(const gpu_collectives *self, const gpu_call *queued, bool any_staged) {
    uint64_t sharers = queued->call.kind == CALL_ALL_GATHER ? (uint64_t)self->link->ranks : 1;
    return any_staged ? SCRATCH_BYTES / sharers / LANE_PACK_BYTES * LANE_PACK_BYTES : LARGEST_PIECE;
}

static wsync_status mark(gpu_collectives *self, wsync_stream stream, wsync_error *error) {
    return cuda_status(lanes_mark((lane_alarm *)self->alarm, stream), self->device,
                       "mark a stream's progress", error);
}

wsync_status nccl_path_run(gpu_collectives *self, const gpu_call *queued, wsync_error *error) {
    /* One rank's misaligned tensor decides the pieces of all. */
    char staged = (char)needs_scratch(queued);
    TRY(rounds_share(self->rounds, &queued->call, &staged, sizeof staged, error));
    bool any_staged = false;
    for (int32_t rank = 0; queued->call.kind != CALL_BROADCAST && rank < self->link->ranks;
         rank++) {
        any_staged = any_staged || self->rounds->slots[rank][0];
    }
    uint64_t most = piece_size(self, queued, any_staged);
    for (uint64_t start = 0; start < queued->call.size; start += most) {
        TRY(mark(self, queued->stream, error));
        TRY(run_piece(self, queued, start, SMALLER(most, queued->call.size - start), error));
        TRY(mark(self, queued->stream, error));
    }
    return WSYNC_OK;
}

static void check_progress(gpu_collectives *self, int64_t now) {
    nccl_path *path = &self->nccl;
    group_link *link = self->link;
    uint32_t marks = self->alarm->marks;
    if (marks != path->marks) {
        path->marks = marks;
        path->marked_at = now;
    }
    int32_t gone = 0;
    while (atomic_load(&link->troubled) && gone < link->ranks && !link_is_gone(link, gone)) {
        gone++;
    }
    bool any_gone = gone < link->ranks && link_is_gone(link, gone);
    path->first_gone_at = any_gone && path->first_gone_at == 0 ? now : path->first_gone_at;
    int64_t timeout = link->rendezvous.values.timeout;
    wsync_error failure = WSYNC_ERROR_INIT;
    if (marks % 2 == 0) {
        return;
    }
    if (any_gone && now - LARGER(path->marked_at, path->first_gone_at) >= SMALLER(GRACE, timeout)) {
        link_explain(link, gone, &failure);
    } else if (now - path->marked_at >= timeout) {
        error_write(&failure, WSYNC_ERR_TIMEOUT, "NCCL kept rank %d waiting for %g s",
                    (int)link->rank, clock_seconds(timeout));
    } else {
        return;
    }
    link_announce_failure(link, &failure);
}

void nccl_path_watch(void *context, int64_t now) {
    gpu_collectives *self = context;
    if (!link_is_gone(self->link, self->link->rank)) {
        check_progress(self, now);
    } else if (self->link->failure.status != WSYNC_OK) {
        nccl_abort(self->nccl.communicator);
    }
}

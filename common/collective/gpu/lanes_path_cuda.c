#include "common/collective/gpu/lanes_path.h"

#include "common/base/identity.h"
#include "common/device/cuda_context.h"

enum {
    /* The most that a rank reads with the one-shot algorithm. It does not apply to two ranks, for
     * which two-shot reads no less. */
    ONE_SHOT_BYTES = 4 << 20,
    /* The same for tensors in a shared buffer, where two-shot costs one fence and no copy. */
    SHARED_ONE_SHOT_BYTES = 2 << 20,
    /* More would take multiprocessors from the caller's other streams, for little gain. */
    MOST_LANES = 64,
    HALF_BYTES = 128 << 10
};

_Static_assert((int)BUFFER_SET_ALIGNMENT == (int)LANE_PACK_BYTES, "kernels read whole packs");

typedef struct gpu_info {
    gpu_uuid uuid;
    uint64_t process;
    int64_t multiprocessors;
} gpu_info;

static gpu_info gpu_info_of(const lanes_path *self, int32_t rank) {
    gpu_info found;
    memcpy(&found, self->rounds->slots[rank], sizeof found);
    return found;
}

/* Chooses the number of lanes. A lane's thread block waits for the same lane of other ranks, so the
 * blocks of all ranks that share a card must fit on it together. */
static wsync_status count_lanes(lanes_path *self, wsync_error *error) {
    int multiprocessors = 0;
    TRY(cuda_status(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount,
                                           WSYNC_CUDA_ORDINAL(self->device)),
                    self->device, "count multiprocessors", error));
    gpu_info own = {.process = identity_of_process(), .multiprocessors = multiprocessors};
    TRY(device_gpus()->describe(self->device, &own.uuid, NULL, 0, error));
    TRY(rounds_share(self->rounds, &(group_call){.kind = CALL_PREPARE}, &own, sizeof own, error));
    int64_t lanes = MOST_LANES;
    for (int32_t rank = 0; rank < self->link->ranks; rank++) {
        gpu_info theirs = gpu_info_of(self, rank);
        int sharers = 1;
        for (int32_t other = 0; other < rank; other++) {
            gpu_info earlier = gpu_info_of(self, other);
            if (memcmp(&earlier.uuid, &theirs.uuid, sizeof theirs.uuid) == 0) {
                sharers++;
                self->launches_in_step |= earlier.process == theirs.process;
            }
        }
        lanes = SMALLER(lanes, theirs.multiprocessors / sharers);
    }
    self->group.count = (uint32_t)LARGER(lanes, 1);
    return WSYNC_OK;
}

static void explain(const group_link *link, uint32_t report, wsync_error *error) {
    int32_t failed_rank = (int32_t)(report / 256);
    if (report % 256 == LANE_MISMATCH) {
        error_write(error, WSYNC_ERR_MISMATCH,
                    "rank %d and rank %d made different calls on the GPU: the collective, dtype, "
                    "size and place in a shared buffer must agree",
                    (int)link->rank, (int)failed_rank);
    } else if (report % 256 == LANE_OVERLAP) {
        error_write(error, WSYNC_ERR_MISMATCH,
                    "two calls of rank %d ran on the GPU at once; order their streams with events",
                    (int)failed_rank);
    } else {
        link_protocol_explain(&link->protocol, failed_rank, error);
    }
}

/* Passes failures from the link to the running kernels, and back. */
static void monitor(void *context, int64_t now) {
    (void)now;
    lanes_path *self = context;
    group_link *link = self->link;
    uint32_t give_up_on = 0;
    for (int32_t rank = 0; rank < link->ranks; rank++) {
        give_up_on |= (uint32_t)link_should_give_up_on(link, rank) << rank;
    }
    self->status->give_up_on = give_up_on;
    uint32_t report = self->status->report;
    if (report != LANE_HEALTHY && !link_is_gone(link, link->rank)) {
        wsync_error failure = WSYNC_ERROR_INIT;
        explain(link, report, &failure);
        link_protocol_fail(&link->protocol, &failure);
    }
}

wsync_status lanes_path_open(lanes_path *self, rounds *shared, wsync_device device,
                             lane_status *status, group_algorithm algorithm, wsync_error *outcome,
                             wsync_error *error) {
    *self = (lanes_path){shared, shared->link, device, status, .algorithm = algorithm};
    lane_group *group = &self->group;
    *group = (lane_group){.status = status,
                          .timeout = self->link->rendezvous.values.timeout,
                          .rank = self->link->rank,
                          .ranks = self->link->ranks};
    TRY(count_lanes(self, error));
    group->half_bytes = HALF_BYTES;
    group_call call = {.kind = CALL_PREPARE, .on_gpu = true, .size = lanes_workspace_size(group)};
    TRY(buffer_set_create(&self->workspaces, self->rounds, &call, self->device, NULL, outcome,
                          error));
    for (int32_t rank = 0; self->workspaces && rank < group->ranks; rank++) {
        group->workspaces[rank] = self->workspaces->pointers[rank];
    }
    if (self->workspaces) {
        link_set_monitor(self->link, monitor, self);
    }
    return WSYNC_OK;
}

/* Everything on which the ranks must agree. */
typedef struct call_terms {
    group_call call;
    uint64_t algorithm;
    uint64_t buffers[2]; /* of the input and the output, where peers use them directly */
    uint64_t offsets[2];
} call_terms;

static uint32_t signature_of(const call_terms *terms) {
    uint64_t hash = span_hash((span){(const char *)terms, sizeof *terms});
    return (uint32_t)(hash ^ hash >> 32);
}

/* Sets `peers` to the tensor's address on each rank, if it lies in a shared buffer and its address
 * and size are multiples of LANE_PACK_BYTES. */
static bool find_on_peers(const lanes_path *self, const gpu_call *queued, bool is_output,
                          call_terms *terms, char **peers) {
    uint64_t offset = 0;
    const buffer_set *set =
        buffer_set_holding(queued->buffers, self->device,
                           is_output ? queued->output : queued->input, queued->call.size, &offset);
    if (!set || !set->aligned || (offset | queued->call.size) % LANE_PACK_BYTES != 0) {
        return false;
    }
    terms->buffers[is_output] = set->number;
    terms->offsets[is_output] = offset;
    for (int32_t rank = 0; rank < set->ranks; rank++) {
        peers[rank] = (char *)set->pointers[rank] + offset;
    }
    return true;
}

static lane_algorithm choose(const lanes_path *self, const gpu_call *queued, call_terms *terms,
                             lane_reduce *reduce) {
    uint64_t size = queued->call.size;
    if (self->algorithm != ALGORITHM_TWO_SHOT && size <= lanes_tagged_capacity(&self->group)) {
        return LANE_ONE_SHOT_TAGGED;
    }
    if (self->algorithm == ALGORITHM_ONE_SHOT) {
        return LANE_ONE_SHOT;
    }
    if (find_on_peers(self, queued, false, terms, reduce->peer_inputs)) {
        if (self->algorithm == ALGORITHM_AUTO && size <= lanes_from_peers_capacity(&self->group) &&
            size * (uint64_t)self->group.ranks <= SHARED_ONE_SHOT_BYTES) {
            return LANE_ONE_SHOT_FROM_PEERS;
        }
        return find_on_peers(self, queued, true, terms, reduce->peer_outputs)
                   ? LANE_TWO_SHOT_DIRECT
                   : LANE_TWO_SHOT_FROM_PEERS;
    }
    bool small = self->group.ranks == 2 || size * (uint64_t)self->group.ranks <= ONE_SHOT_BYTES;
    return self->algorithm == ALGORITHM_AUTO && small ? LANE_ONE_SHOT : LANE_TWO_SHOT;
}

static wsync_status launch(const lanes_path *self, const gpu_call *queued, wsync_error *error) {
    const group_call *call = &queued->call;
    call_terms terms = {.call = *call};
    cudaError_t result = cudaSuccess;
    if (call->kind == CALL_ALL_REDUCE && call->size > 0) {
        lane_reduce reduce = {.fold = call_operator(call),
                              .input = queued->input,
                              .output = queued->output,
                              .size = call->size};
        call_reduce_type(call->dtype, &reduce.type);
        terms.algorithm = reduce.algorithm = choose(self, queued, &terms, &reduce);
        reduce.signature = signature_of(&terms);
        result = lanes_reduce(&self->group, &reduce, queued->stream);
    } else {
        lane_gather gather = gpu_gather_of(queued);
        gather.signature = signature_of(&terms);
        result = lanes_gather(&self->group, &gather, queued->stream);
    }
    return cuda_status(result, self->device, "launch a collective", error);
}

/* Threads on one card share the driver's queues and locks, so what one does while its kernel waits
 * can keep another from launching. Such ranks therefore wait for each other before and after every
 * launch. */
wsync_status lanes_path_run(lanes_path *self, const gpu_call *queued, bool is_captured,
                            wsync_error *error) {
    if (!self->launches_in_step || is_captured) {
        return launch(self, queued, error);
    }
    TRY(rounds_wait_for_all(self->rounds, &queued->call, 0, error));
    TRY(launch(self, queued, error));
    return rounds_wait_for_all(self->rounds, &queued->call, 0, error);
}

/* The progress thread would find a kernel's report too, but only some milliseconds later. */
wsync_status lanes_path_check(lanes_path *self, wsync_error *error) {
    if (!self->workspaces || self->status->report == LANE_HEALTHY) {
        return WSYNC_OK;
    }
    link_set_monitor(self->link, monitor, self);
    return link_check(self->link, false, error);
}

bool lanes_path_stop(lanes_path *self) {
    /* A graph may still be replaying, and must end before its memory goes. */
    self->status->give_up_on = UINT32_MAX;
    cuda_scope scope;
    if (cuda_enter(self->device, &scope, NULL) == WSYNC_OK) {
        cuda_finish(&scope, cudaDeviceSynchronize(), self->device, "finish", NULL);
    }
    buffer_set_unmap(self->workspaces);
    return self->workspaces->exported_from_gpu;
}

void lanes_path_close(lanes_path *self) {
    buffer_set_destroy(self->workspaces);
}

/* The host's side of our own kernels: their shape, the choice of algorithm, and their alarm. */
#include "common/base/identity.h"
#include "common/collective/gpu/gpu_paths.h"
#include "common/collective/link_protocol.h"
#include "common/device/cuda_context.h"

enum {
    /* What one rank reads in one shot, at most. Two ranks read no less in two shots. */
    ONE_SHOT_BYTES = 4 << 20,
    /* More would take multiprocessors from the caller's other streams, for little gain. */
    MOST_LANES = 64,
    HALF_BYTES = 128 << 10
};

_Static_assert((int)BUFFER_SET_ALIGNMENT == (int)LANE_PACK_BYTES, "kernels read whole packs");

typedef struct rank_slot {
    gpu_uuid uuid;
    uint64_t process;
    int64_t multiprocessors;
} rank_slot;

static rank_slot rank_slot_of(const gpu_collectives *self, int32_t rank) {
    rank_slot found;
    memcpy(&found, self->rounds->slots[rank], sizeof found);
    return found;
}

/* A block waits for its peers, so those of all ranks on a card must be resident together. */
static wsync_status survey_ranks(gpu_collectives *self, wsync_error *error) {
    int multiprocessors = 0;
    TRY(cuda_status(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount,
                                           WSYNC_CUDA_ORDINAL(self->device)),
                    self->device, "count multiprocessors", error));
    rank_slot own = {.process = identity_of_process(), .multiprocessors = multiprocessors};
    TRY(device_gpus()->describe(self->device, &own.uuid, NULL, 0, error));
    TRY(rounds_share(self->rounds, &(group_call){.kind = CALL_PREPARE}, &own, sizeof own, error));
    int64_t lanes = MOST_LANES;
    for (int32_t rank = 0; rank < self->link->ranks; rank++) {
        rank_slot theirs = rank_slot_of(self, rank);
        int sharers = 1;
        for (int32_t other = 0; other < rank; other++) {
            rank_slot earlier = rank_slot_of(self, other);
            if (memcmp(&earlier.uuid, &theirs.uuid, sizeof theirs.uuid) == 0) {
                sharers++;
                self->lanes.launches_in_step |= earlier.process == theirs.process;
            }
        }
        lanes = SMALLER(lanes, theirs.multiprocessors / sharers);
    }
    self->lanes.group.count = (uint32_t)LARGER(lanes, 1);
    return WSYNC_OK;
}

wsync_status lanes_path_open(gpu_collectives *self, group_algorithm algorithm, wsync_error *outcome,
                             wsync_error *error) {
    lanes_path *path = &self->lanes;
    lane_group *group = &path->group;
    path->algorithm = algorithm;
    *group = (lane_group){.alarm = (lane_alarm *)self->alarm,
                          .timeout = self->link->rendezvous.values.timeout,
                          .rank = self->link->rank,
                          .ranks = self->link->ranks};
    TRY(survey_ranks(self, error));
    group->half_bytes = HALF_BYTES;
    group_call call = {.kind = CALL_PREPARE, .on_gpu = true, .size = lanes_workspace_size(group)};
    TRY(buffer_set_create(&path->workspaces, self->rounds, &call, self->device, NULL, outcome,
                          error));
    for (int32_t rank = 0; path->workspaces && rank < group->ranks; rank++) {
        group->workspaces[rank] = path->workspaces->pointers[rank];
    }
    return WSYNC_OK;
}

/* Everything on which the ranks must agree. */
typedef struct agreement {
    group_call call;
    uint64_t algorithm;
    uint64_t buffers[2]; /* of the input and the output, where peers use them directly */
    uint64_t offsets[2];
} agreement;

static uint32_t signature_of(const agreement *terms) {
    uint64_t hash = span_hash((span){(const char *)terms, sizeof *terms});
    return (uint32_t)(hash ^ hash >> 32);
}

/* Sets `peers` if the tensor is whole packs of a shared buffer. */
static bool find_on_peers(const gpu_collectives *self, const gpu_call *queued, bool is_output,
                          agreement *terms, char **peers) {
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

static lane_algorithm choose(const gpu_collectives *self, const gpu_call *queued, agreement *terms,
                             lane_reduce *reduce) {
    const lanes_path *path = &self->lanes;
    uint64_t size = queued->call.size;
    if (path->algorithm != ALGORITHM_TWO_SHOT && size <= lanes_tagged_capacity(&path->group)) {
        return LANE_ONE_SHOT_TAGGED;
    }
    if (path->algorithm == ALGORITHM_ONE_SHOT) {
        return LANE_ONE_SHOT;
    }
    if (find_on_peers(self, queued, false, terms, reduce->peer_inputs)) {
        return find_on_peers(self, queued, true, terms, reduce->peer_outputs)
                   ? LANE_TWO_SHOT_DIRECT
                   : LANE_TWO_SHOT_FROM_PEERS;
    }
    bool small = path->group.ranks == 2 || size * (uint64_t)path->group.ranks <= ONE_SHOT_BYTES;
    return path->algorithm == ALGORITHM_AUTO && small ? LANE_ONE_SHOT : LANE_TWO_SHOT;
}

static wsync_status launch(const gpu_collectives *self, const gpu_call *queued,
                           wsync_error *error) {
    const group_call *call = &queued->call;
    agreement terms = {.call = *call};
    cudaError_t result = cudaSuccess;
    if (call->kind == CALL_ALL_REDUCE && call->size > 0) {
        lane_reduce reduce = {.fold = call_operator(call),
                              .input = queued->input,
                              .output = queued->output,
                              .size = call->size};
        call_reduce_type(call->dtype, &reduce.type);
        terms.algorithm = reduce.algorithm = choose(self, queued, &terms, &reduce);
        reduce.signature = signature_of(&terms);
        result = lanes_reduce(&self->lanes.group, &reduce, queued->stream);
    } else {
        lane_gather gather = gpu_gather_of(queued);
        gather.signature = signature_of(&terms);
        result = lanes_gather(&self->lanes.group, &gather, queued->stream);
    }
    return cuda_status(result, self->device, "launch a collective", error);
}

/* Threads on one card share the driver's queues and locks, so what one does while its kernel waits
 * can keep another from launching. Between two meetings, nobody does anything but launch. */
wsync_status lanes_path_run(gpu_collectives *self, const gpu_call *queued, wsync_error *error) {
    if (!self->lanes.launches_in_step || gpu_is_capturing(self->device, queued->stream)) {
        return launch(self, queued, error);
    }
    TRY(rounds_meet(self->rounds, &queued->call, 0, error));
    TRY(launch(self, queued, error));
    return rounds_meet(self->rounds, &queued->call, 0, error);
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
        link_explain(link, failed_rank, error);
    }
}

void lanes_path_watch(void *context, int64_t now) {
    (void)now;
    gpu_collectives *self = context;
    group_link *link = self->link;
    uint32_t hopeless = 0;
    for (int32_t rank = 0; rank < link->ranks; rank++) {
        hopeless |= (uint32_t)link_is_hopeless(link, rank) << rank;
    }
    self->alarm->hopeless = hopeless;
    uint32_t report = self->alarm->report;
    if (report != LANE_HEALTHY && !link_is_gone(link, link->rank)) {
        wsync_error failure = WSYNC_ERROR_INIT;
        explain(link, report, &failure);
        link_announce_failure(link, &failure);
    }
}

#include "common/collective/host/host.h"

#include <stdlib.h>

/* Up to this size for all ranks together, each rank reduces everything, which saves a round. */
#define ONE_SHOT_BYTES 16384

/* The part of a call that one slot holds. */
typedef struct segment {
    const group_call *call;
    uint64_t start;
    uint64_t size;
    const char *input; /* both of the whole tensor */
    char *output;
} segment;

wsync_status host_open(host_collectives *self, rounds *shared, group_algorithm algorithm,
                       wsync_error *error) {
    size_t ranks = (size_t)shared->link->ranks;
    *self = (host_collectives){shared, algorithm, reduce_fastest_path(),
                               calloc(ranks, sizeof *self->sources),
                               calloc(ranks, sizeof *self->targets)};
    return self->sources && self->targets ? WSYNC_OK : error_no_memory(error);
}

void host_close(host_collectives *self) {
    free((void *)self->sources);
    free((void *)self->targets);
}

static wsync_status share_segment(host_collectives *self, const segment *part, wsync_error *error) {
    return rounds_share(self->rounds, part->call, part->input + part->start, part->size, error);
}

static wsync_status broadcast(host_collectives *self, const segment *part, wsync_error *error) {
    if (part->call->detail == (uint64_t)self->rounds->link->rank) {
        return share_segment(self, part, error);
    }
    TRY(rounds_wait_for_all(self->rounds, part->call, part->size, error));
    memcpy(part->output + part->start, self->rounds->slots[part->call->detail], part->size);
    return WSYNC_OK;
}

/* Row i of rank r's input becomes row i * ranks + r of the output. */
static wsync_status gather(host_collectives *self, const segment *part, wsync_error *error) {
    TRY(share_segment(self, part, error));
    uint64_t ranks = (uint64_t)self->rounds->link->ranks;
    uint64_t row_size = part->call->detail;
    uint64_t row = part->start / row_size;
    uint64_t column = part->start % row_size;
    for (uint64_t done = 0; done < part->size; row++, column = 0) {
        uint64_t size = SMALLER(row_size - column, part->size - done);
        for (uint64_t rank = 0; rank < ranks; rank++) {
            memcpy(part->output + (row * ranks + rank) * row_size + column,
                   self->rounds->slots[rank] + done, size);
        }
        done += size;
    }
    return WSYNC_OK;
}

/* Folds `size` bytes at `offset` of every rank's segment into the first `target_count` targets. */
static void fold(host_collectives *self, const segment *part, uint64_t offset, uint64_t size,
                 int target_count) {
    const group_link *link = self->rounds->link;
    for (int32_t rank = 0; rank < link->ranks; rank++) {
        const char *whole =
            rank == link->rank ? part->input + part->start : self->rounds->slots[rank];
        self->sources[rank] = whole + offset;
    }
    reduce_job job = {.fold = call_operator(part->call),
                      .source_count = link->ranks,
                      .target_count = target_count,
                      .sources = self->sources,
                      .targets = self->targets,
                      .prefetch_targets = target_count > 1,
                      .size = size};
    call_reduce_type(part->call->dtype, &job.type);
    reduce_on_cpu(&job, self->path);
}

static wsync_status reduce_in_one_shot(host_collectives *self, const segment *part,
                                       wsync_error *error) {
    TRY(share_segment(self, part, error));
    self->targets[0] = part->output + part->start;
    fold(self, part, 0, part->size, 1);
    return WSYNC_OK;
}

/* Each rank reduces one slice, and leaves the result in place of what it read. A cache line then
 * travels only between two ranks, once each way. */
static wsync_status reduce_in_two_shots(host_collectives *self, const segment *part,
                                        wsync_error *error) {
    const group_link *link = self->rounds->link;
    uint64_t ranks = (uint64_t)link->ranks;
    uint64_t stride = round_up((part->size + ranks - 1) / ranks, SHM_ROUNDS_LINE_BYTES);
    uint64_t first = SMALLER(stride * (uint64_t)link->rank, part->size);
    uint64_t end = SMALLER(first + stride, part->size);
    const char *input = part->input + part->start;
    char *output = part->output + part->start;
    char *own = rounds_outgoing(self->rounds);
    memcpy(own, input, first);
    memcpy(own + end, input + end, part->size - end);
    TRY(rounds_wait_for_all(self->rounds, part->call, part->size, error));
    for (int32_t rank = 0; rank < link->ranks; rank++) {
        self->targets[rank] = (rank == link->rank ? output : self->rounds->slots[rank]) + first;
    }
    fold(self, part, first, end - first, link->ranks);
    TRY(rounds_wait_for_all(self->rounds, part->call, 0, error));
    memcpy(output, own, first);
    memcpy(output + end, own + end, part->size - end);
    return WSYNC_OK;
}

static bool takes_two_shots(const host_collectives *self, uint64_t size) {
    if (!rounds_share_memory(self->rounds) || self->algorithm == ALGORITHM_ONE_SHOT) {
        return false;
    }
    return self->algorithm == ALGORITHM_TWO_SHOT ||
           size * (uint64_t)self->rounds->link->ranks > ONE_SHOT_BYTES;
}

static wsync_status run_segment(host_collectives *self, const segment *part, wsync_error *error) {
    if (part->call->kind == CALL_BROADCAST) {
        return broadcast(self, part, error);
    }
    if (part->call->kind == CALL_ALL_GATHER) {
        return gather(self, part, error);
    }
    return takes_two_shots(self, part->size) ? reduce_in_two_shots(self, part, error)
                                             : reduce_in_one_shot(self, part, error);
}

wsync_status host_run(host_collectives *self, const group_call *call, const char *input,
                      char *output, wsync_error *error) {
    if (call->size == 0) {
        return rounds_wait_for_all(self->rounds, call, 0, error);
    }
    if (self->rounds->link->ranks == 1) {
        memmove(output, input, call->size);
        return WSYNC_OK;
    }
    segment part = {call, 0, 0, input, output};
    for (; part.start < call->size; part.start += part.size) {
        part.size = SMALLER(self->rounds->capacity, call->size - part.start);
        TRY(run_segment(self, &part, error));
    }
    return WSYNC_OK;
}

/* Collectives between GPUs that map each other's workspaces.
 *
 * A call is cut into lanes. A lane is one thread block on each rank, with its own part of the
 * workspace and its own count of rounds, so it waits only for the same lane of other ranks. In a
 * round it writes one of its two halves, posts a flag to every rank, waits for theirs and reads
 * their halves. Passing a round shows that all have finished reading the one before, so the other
 * half is free again. The count lives in the workspace, which lets a graph be replayed.
 *
 * Functions work on the current device and give a cudaError_t. */
#ifndef KERNELS_LANES_H
#define KERNELS_LANES_H

#include <stdint.h>

#include "kernels/reduce.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    LANE_MAX_RANKS = 8,
    LANE_MAX_COUNT = 128,
    LANE_PACK_BYTES = 16, /* what a thread moves at once */
    LANE_TAGGED_COUNT = 32,
    LANE_TAGGED_BYTES = 2048 /* of a tensor, for each of those lanes */
};

typedef enum lane_fault {
    LANE_HEALTHY,
    LANE_TIMEOUT,
    LANE_MISMATCH,
    LANE_STOPPED, /* by `give_up_on` */
    LANE_OVERLAP  /* two calls of one rank ran at once */
} lane_fault;

/* In pinned host memory, zeroed at first. */
typedef struct lane_status {
    uint32_t give_up_on; /* from the host: a bit for each rank not to wait for */
    uint32_t report;     /* from the GPU, once: a lane_fault, plus 256 times the rank at fault */
    uint32_t marks;      /* how many lanes_mark have run */
} lane_status;

/* `count` and `half_bytes` are the same on all ranks. All ranks' blocks must fit on their GPUs at
 * the same time. */
typedef struct lane_group {
    char *workspaces[LANE_MAX_RANKS]; /* zeroed at first */
    lane_status *status;
    int64_t timeout; /* of each wait, in nanoseconds */
    int32_t rank;
    int32_t ranks;
    uint32_t count;      /* of lanes */
    uint32_t half_bytes; /* a multiple of 1024 */
} lane_group;

typedef enum lane_algorithm {
    /* One-shot: every rank reduces everything. Tagged pushes words that carry their own flag, which
     * saves the fences and doubles the traffic; it is limited to lanes_tagged_capacity. */
    LANE_ONE_SHOT_TAGGED,
    LANE_ONE_SHOT,
    /* Two-shot: each rank reduces a slice, and the slices are exchanged. */
    LANE_TWO_SHOT,
    LANE_TWO_SHOT_FROM_PEERS, /* reads `peer_inputs` where they are */
    LANE_TWO_SHOT_DIRECT      /* and writes `peer_outputs`, so no data passes the workspace */
} lane_algorithm;

/* `size` is in bytes and not 0. Ranks whose signatures differ fail with LANE_MISMATCH. */
typedef struct lane_reduce {
    uint32_t signature;
    lane_algorithm algorithm;
    reduce_type type;
    reduce_operator fold;
    const char *input;
    char *output; /* filled with ones, a NaN or -1, if the call fails */
    uint64_t size;
    /* Where these are used, they and the size are multiples of LANE_PACK_BYTES. */
    char *peer_inputs[LANE_MAX_RANKS];
    char *peer_outputs[LANE_MAX_RANKS];
} lane_reduce;

/* Row i of rank r's input becomes row i * ranks + r of the output. The size may be 0. */
typedef struct lane_gather {
    uint32_t signature;
    int32_t source; /* the rank that a broadcast copies whole; -1 for an allgather */
    const char *input;
    char *output;
    uint64_t size; /* of the input */
    uint64_t row_size;
} lane_gather;

uint64_t lanes_workspace_size(const lane_group *group);

static inline uint64_t lanes_tagged_capacity(const lane_group *group) {
    uint64_t lanes = group->count < LANE_TAGGED_COUNT ? group->count : (uint32_t)LANE_TAGGED_COUNT;
    return lanes * LANE_TAGGED_BYTES;
}

/* Loading a kernel at its first launch could wait for one that spins, so call these first. */
int lanes_load_reduce(int ranks);
int lanes_load_gather(void);

int lanes_reduce(const lane_group *group, const lane_reduce *call, void *stream);
int lanes_gather(const lane_group *group, const lane_gather *call, void *stream);

/* These two help with collectives that NCCL runs. lanes_place copies bytes [start, start + size) of
 * every rank's input, which lie `stride` apart in `segments`, to their places in the output;
 * `start` and `stride` are multiples of LANE_PACK_BYTES. lanes_mark adds 1 to status->marks when
 * the stream reaches it. */
int lanes_place(const lane_gather *call, int ranks, const char *segments, uint64_t stride,
                uint64_t start, uint64_t size, void *stream);
int lanes_mark(lane_status *status, void *stream);

#ifdef __cplusplus
}
#endif
#endif

/* The types of lanes.h, which its kernels share. */
#ifndef KERNELS_LANES_TYPES_H
#define KERNELS_LANES_TYPES_H

#include <stdint.h>

#include "kernels/reduce_types.h"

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
    LANE_ONE_SHOT_FROM_PEERS, /* reads `peer_inputs`; limited to lanes_from_peers_capacity */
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

#endif

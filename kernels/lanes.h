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

#include "kernels/lanes_types.h"

#ifdef __cplusplus
extern "C" {
#endif

uint64_t lanes_workspace_size(const lane_group *group);

static inline uint64_t lanes_tagged_capacity(const lane_group *group) {
    uint64_t lanes = group->count < LANE_TAGGED_COUNT ? group->count : (uint32_t)LANE_TAGGED_COUNT;
    return lanes * LANE_TAGGED_BYTES;
}

uint64_t lanes_from_peers_capacity(const lane_group *group);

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

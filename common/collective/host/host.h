/* Collectives on host memory, cut into rounds. */
#ifndef COMMON_COLLECTIVE_HOST_HOST_H
#define COMMON_COLLECTIVE_HOST_HOST_H

#include "common/collective/host/rounds.h"
#include "common/collective/tuning.h"

/* Starts zeroed. */
typedef struct host_collectives {
    rounds *rounds;
    group_algorithm algorithm;
    reduce_path path;
    const char **sources; /* room for one of each for every rank */
    char **targets;
} host_collectives;

WSYNC_MUST_USE wsync_status host_open(host_collectives *self, rounds *shared,
                                      group_algorithm algorithm, wsync_error *error);
void host_close(host_collectives *self);

/* A broadcast, an allgather or an allreduce, whose arguments have been checked. */
WSYNC_MUST_USE wsync_status host_run(host_collectives *self, const group_call *call,
                                     const char *input, char *output, wsync_error *error);

#endif

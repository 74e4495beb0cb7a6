/* A child process that runs probes. It lasts for many, since CUDA takes seconds to start. The
 * parent must never initialise CUDA while it has workers to start. */
#ifndef CLI_DOCTOR_WORKER_H
#define CLI_DOCTOR_WORKER_H

#include <sys/types.h>

#include "cli/doctor/probe.h"

enum {
    WORKER_SEES_ALL = -1
};

/* Starts zeroed, but for its first two members. */
typedef struct worker {
    const options *given;
    int only_card; /* of the parent's visible ones, which is then its cuda:0; or WORKER_SEES_ALL */
    pid_t process; /* 0 while it has none */
    int socket;
    int64_t deadline;
} worker;

/* Starts its process if it has none. Each order must be followed by a wait. */
void worker_order(worker *self, const probe_order *order);
/* A process that dies or hangs gives a failure, and is replaced at the next order. */
void worker_wait(worker *self, probe_answer *answer);
/* Ends them side by side. */
void workers_stop(worker *all, size_t count);

/* How many GPUs a worker would see. */
int worker_count_gpus(void);

#endif

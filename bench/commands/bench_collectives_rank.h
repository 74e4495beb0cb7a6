/* One rank's part in timing collectives. The baseline for Open MPI uses it too. */
#ifndef BENCH_COMMANDS_BENCH_COLLECTIVES_RANK_H
#define BENCH_COMMANDS_BENCH_COLLECTIVES_RANK_H

#include <weightsync/collective.h>

#include "common/base/error.h"

enum {
    BENCH_USUAL_DTYPES = 3,
    BENCH_USUAL_COUNTS = 7,
    BENCH_MOST_RANKS = 64 /* whose sums are still exact in bfloat16 */
};
extern const wsync_dtype bench_usual_dtypes[BENCH_USUAL_DTYPES];
extern const int64_t bench_usual_counts[BENCH_USUAL_COUNTS];

/* The caller sets the first three fields, and zeroes the rest. */
typedef struct bench_rank {
    wsync_group *group; /* borrowed */
    wsync_device device;
    bool gathers; /* times allgather instead of allreduce */
    wsync_stream stream;
    char *memory; /* the input, then the output; NULL if they are in a shared buffer */
    char *staging;
    wsync_view input;
    wsync_view output;
    int64_t counts[2];
} bench_rank;

/* Collective. Makes room for `largest` elements of any dtype. Close it on failure too. */
WSYNC_MUST_USE wsync_status bench_rank_open(bench_rank *self, int64_t largest, bool registered,
                                            wsync_error *error);
void bench_rank_close(bench_rank *self);

/* Fills the input, and spoils the output. */
WSYNC_MUST_USE wsync_status bench_rank_load(bench_rank *self, wsync_dtype dtype, int64_t count,
                                            wsync_error *error);
WSYNC_MUST_USE wsync_status bench_rank_verify(bench_rank *self, wsync_error *error);

typedef wsync_status (*bench_step)(void *context, wsync_error *error);

/* A bench_step whose context is a bench_rank: makes the call that is being timed. */
wsync_status bench_rank_call(void *context, wsync_error *error);

/* Collective. The time of one step, from batches of them back to back: the slowest rank's in each
 * batch, and the median of the batches. */
WSYNC_MUST_USE wsync_status bench_rank_time(bench_rank *self, bench_step step, void *context,
                                            double *seconds, wsync_error *error);

/* The same for steps that are captured in a CUDA graph, which is then replayed. */
WSYNC_MUST_USE wsync_status bench_rank_time_replays(bench_rank *self, bench_step step,
                                                    void *context, double *seconds,
                                                    wsync_error *error);

/* Collective. Times, on rank 0's GPU, one plain kernel that reads an input and writes an output of
 * `size` bytes for every rank. */
WSYNC_MUST_USE wsync_status bench_rank_time_floor(bench_rank *self, uint64_t size, double *seconds,
                                                  wsync_error *error);

#endif

/* The ranks of bench collectives. They may be forked, so the caller must not have used CUDA. */
#ifndef BENCH_COMMANDS_BENCH_COLLECTIVES_RUN_H
#define BENCH_COMMANDS_BENCH_COLLECTIVES_RUN_H

#include <stdatomic.h>

#include "bench/commands/bench_collectives_rank.h"
#include "common/collective/tuning.h"

typedef struct bench_row {
    wsync_dtype dtype;
    int64_t count;
    double seconds;
    double floor_seconds; /* 0 unless it is an allreduce on one GPU */
} bench_row;

/* Starts zeroed, in memory that forked children share. */
typedef struct bench_run {
    int ranks;
    bool threads;
    bool registered;
    bool gathers;
    group_tuning tuning;
    wsync_settings *settings[BENCH_MOST_RANKS];
    size_t row_count;
    bench_row rows[BENCH_USUAL_DTYPES * BENCH_USUAL_COUNTS]; /* the longest last */

    int cards; /* that the ranks are spread over; 0 on the CPU */
    char card_name[256];
    atomic_bool failed;
    wsync_error failure; /* the first */
} bench_run;

/* Fills in the times, and the fields after them. */
WSYNC_MUST_USE wsync_status bench_run_ranks(bench_run *self, wsync_error *error);

#endif

#include "bench/commands/bench_collectives_rank.h"

wsync_status bench_rank_time_replays(bench_rank *self, bench_step step, void *context,
                                     double *seconds, wsync_error *error) {
    (void)self, (void)step, (void)context, (void)seconds;
    return error_set(error, WSYNC_ERR_DEVICE, "this build has no CUDA support");
}

wsync_status bench_rank_time_floor(bench_rank *self, uint64_t size, double *seconds,
                                   wsync_error *error) {
    (void)size;
    return bench_rank_time_replays(self, NULL, NULL, seconds, error);
}

/* Times allreduce on the CPU beside MPI's, in the same processes and on the same buffers:
 *
 *     mpirun -n 8 build/bench/collectives_mpi
 *
 * MPI has no 16-bit floats, so for those it is lent our own vectorised loop as an operation. */
#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/commands/bench_collectives_rank.h"
#include "cli/trial/local_job.h"
#include "common/collective/call.h"

static reduce_type current_type;
static MPI_Op narrow_sum;

static void add_narrow(void *input, void *total, int *count, MPI_Datatype *datatype) {
    (void)datatype;
    const char *sources[] = {input, total};
    char *targets[] = {total};
    reduce_job job = {.type = current_type,
                      .fold = REDUCE_SUM,
                      .source_count = 2,
                      .target_count = 1,
                      .sources = sources,
                      .targets = targets,
                      .size = (size_t)*count * 2};
    reduce_on_cpu(&job, reduce_fastest_path());
}

/* MPI ends the program itself on an error. */
static wsync_status call_mpi(void *context, wsync_error *error) {
    (void)error;
    const bench_rank *self = context;
    bool wide = current_type == REDUCE_FLOAT32;
    MPI_Allreduce(self->input.data, self->output.data, (int)self->counts[0],
                  wide ? MPI_FLOAT : MPI_UINT16_T, wide ? MPI_SUM : narrow_sum, MPI_COMM_WORLD);
    return WSYNC_OK;
}

static wsync_status open_group(wsync_group **group, wsync_error *error) {
    int rank = 0;
    int ranks = 0;
    local_endpoint endpoint = local_job_endpoint();
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Bcast(endpoint.name, sizeof endpoint.name, MPI_CHAR, 0, MPI_COMM_WORLD);
    if (ranks > BENCH_MOST_RANKS) {
        return error_set(error, WSYNC_ERR_SETTINGS, "start at most %d ranks", BENCH_MOST_RANKS);
    }
    wsync_settings *given = NULL;
    TRY(wsync_settings_create(WSYNC_ROLE_GROUP, &given, error));
    wsync_status status = wsync_settings_set(given, "endpoint", endpoint.name, error);
    status =
        status == WSYNC_OK ? local_job_place(given, (size_t)rank, (size_t)ranks, error) : status;
    status = status == WSYNC_OK ? wsync_group_open(given, group, error) : status;
    wsync_settings_destroy(given);
    return status;
}

static wsync_status measure(bench_rank *self, bench_step step, wsync_dtype dtype, int64_t count,
                            double *seconds, wsync_error *error) {
    TRY(bench_rank_load(self, dtype, count, error));
    TRY(bench_rank_time(self, step, self, seconds, error));
    return bench_rank_verify(self, error);
}

static wsync_status compare(bench_rank *self, wsync_error *error) {
    TRY(open_group(&self->group, error));
    TRY(bench_rank_open(self, bench_usual_counts[BENCH_USUAL_COUNTS - 1], false, error));
    bool prints = wsync_group_rank(self->group) == 0;
    if (prints) {
        char version[MPI_MAX_LIBRARY_VERSION_STRING];
        int length = 0;
        MPI_Get_library_version(version, &length);
        printf("%d ranks, beside %.*s\n%-10s %10s %14s %10s %10s\n",
               (int)wsync_group_world_size(self->group), (int)strcspn(version, ",\n"), version,
               "dtype", "elements", "weightsync us", "MPI us", "speed-up");
    }
    for (int i = 0; i < BENCH_USUAL_DTYPES * BENCH_USUAL_COUNTS; i++) {
        wsync_dtype dtype = bench_usual_dtypes[i / BENCH_USUAL_COUNTS];
        int64_t count = bench_usual_counts[i % BENCH_USUAL_COUNTS];
        double ours = 0;
        double theirs = 0;
        call_reduce_type(dtype, &current_type);
        TRY(measure(self, bench_rank_call, dtype, count, &ours, error));
        TRY(measure(self, call_mpi, dtype, count, &theirs, error));
        if (prints) {
            printf("%-10s %10" PRId64 " %14.2f %10.2f %10.2f\n", wsync_dtype_name(dtype), count,
                   ours * 1e6, theirs * 1e6, theirs / ours);
        }
    }
    return WSYNC_OK;
}

int main(int count, char **arguments) {
    int provided = 0;
    MPI_Init_thread(&count, &arguments, MPI_THREAD_FUNNELED, &provided);
    MPI_Op_create(add_narrow, true, &narrow_sum);
    bench_rank self = {.device = WSYNC_CPU};
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_status status = compare(&self, &error);
    wsync_group_close(self.group);
    bench_rank_close(&self);
    if (status != WSYNC_OK) {
        fprintf(stderr, "%s\n", error.message);
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
    MPI_Op_free(&narrow_sum);
    MPI_Finalize();
    return EXIT_SUCCESS;
}

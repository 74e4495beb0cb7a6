#include "bench/commands/bench_collectives_run.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/interrupt.h"
#include "common/base/memory.h"
#include "common/device/device.h"
#include "common/settings/settings.h"

typedef struct worker {
    bench_run *run;
    int rank;
    int cards;
    bench_rank bench;
    pthread_t thread;
} worker;

static void report(bench_run *run, const wsync_error *failure) {
    if (!atomic_exchange(&run->failed, true)) {
        run->failure = *failure;
    }
}

/* A rank that fails before it has joined would otherwise be waited for. */
static bool keep_going(void *context, const wsync_progress *progress) {
    (void)progress;
    return !atomic_load(&((bench_run *)context)->failed) && !interrupt_requested();
}

/* `cuda` spreads the ranks over all visible GPUs, and so does `auto` if there are any. */
static wsync_status choose_device(worker *self, wsync_error *error) {
    bench_run *run = self->run;
    int32_t wanted = settings_values(run->settings[self->rank])->device;
    int count = 0;
    if (wanted == WSYNC_CPU ||
        (wanted == DEVICE_AUTO && device_gpus()->count(&count, NULL) != WSYNC_OK)) {
        return run->tuning.algorithm == ALGORITHM_NCCL
                   ? error_set(error, WSYNC_ERR_SETTINGS, "--algorithm nccl needs a GPU")
                   : WSYNC_OK;
    }
    TRY(device_check(wanted > WSYNC_CPU ? wanted : WSYNC_CUDA(0), error));
    TRY(device_gpus()->count(&count, error));
    self->cards = wanted > WSYNC_CPU ? 1 : SMALLER(count, run->ranks);
    self->bench.device = wanted > WSYNC_CPU ? wanted : WSYNC_CUDA(self->rank % count);
    if (self->rank != 0) {
        return WSYNC_OK;
    }
    gpu_uuid uuid;
    run->cards = self->cards;
    return device_gpus()->describe(self->bench.device, &uuid, run->card_name, sizeof run->card_name,
                                   error);
}

static wsync_status measure_row(worker *self, bench_row *row, wsync_error *error) {
    bench_rank *bench = &self->bench;
    TRY(bench_rank_load(bench, row->dtype, row->count, error));
    if (bench->device == WSYNC_CPU) {
        TRY(bench_rank_time(bench, bench_rank_call, bench, &row->seconds, error));
    } else {
        TRY(bench_rank_time_replays(bench, bench_rank_call, bench, &row->seconds, error));
    }
    TRY(bench_rank_verify(bench, error));
    if (self->cards != 1 || bench->gathers) {
        return WSYNC_OK;
    }
    uint64_t size = (uint64_t)row->count * wsync_dtype_bits(row->dtype) / 8;
    return bench_rank_time_floor(bench, size, &row->floor_seconds, error);
}

static wsync_status measure(worker *self, wsync_error *error) {
    bench_run *run = self->run;
    bench_rank *bench = &self->bench;
    TRY(choose_device(self, error));
    wsync_settings_set_observer(run->settings[self->rank], keep_going, run);
    TRY(group_open_tuned(run->settings[self->rank], run->tuning, &bench->group, error));
    TRY(bench_rank_open(bench, run->rows[run->row_count - 1].count, run->registered, error));
    for (size_t i = 0; i < run->row_count; i++) {
        bench_row row = {run->rows[i].dtype, run->rows[i].count, 0, 0};
        TRY(interrupt_check(error));
        TRY(measure_row(self, &row, error));
        if (self->rank == 0) {
            run->rows[i].seconds = row.seconds;
            run->rows[i].floor_seconds = row.floor_seconds;
        }
    }
    return wsync_group_barrier(bench->group, error);
}

static void *work(void *context) {
    worker *self = context;
    wsync_error error = WSYNC_ERROR_INIT;
    if (measure(self, &error) != WSYNC_OK) {
        report(self->run, &error);
    }
    wsync_group_close(self->bench.group);
    bench_rank_close(&self->bench);
    return NULL;
}

static void run_threads(bench_run *self, worker *workers) {
    /* Streams that share one of the driver's queues would wait for each other's kernels. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    int started = 0;
    for (; started < self->ranks; started++) {
        errno = pthread_create(&workers[started].thread, NULL, work, &workers[started]);
        if (errno != 0) {
            wsync_error error = WSYNC_ERROR_INIT;
            error_write_errno(&error, "cannot start rank %d", started);
            report(self, &error);
            break;
        }
    }
    while (started > 0) {
        pthread_join(workers[--started].thread, NULL);
    }
}

static void run_processes(bench_run *self, worker *workers) {
    wsync_error error = WSYNC_ERROR_INIT;
    for (int rank = 0; rank < self->ranks && error.status == WSYNC_OK; rank++) {
        pid_t process = fork();
        if (process == 0) {
            prctl(PR_SET_PDEATHSIG, SIGTERM);
            work(&workers[rank]);
            _exit(EXIT_SUCCESS);
        } else if (process < 0) {
            error_write_errno(&error, "cannot start rank %d", rank);
            report(self, &error);
        }
    }
    int status = 0;
    for (pid_t ended = 0; ended >= 0; ended = waitpid(-1, &status, WNOHANG)) {
        if (interrupt_check(&error) != WSYNC_OK) {
            report(self, &error);
        } else if (ended > 0 && status != 0) {
            error_write(&error, WSYNC_ERR_PEER, "a rank died; did memory run out?");
            report(self, &error);
        }
        clock_sleep(ended > 0 ? 0 : 20 * MILLISECOND);
    }
}

wsync_status bench_run_ranks(bench_run *self, wsync_error *error) {
    worker workers[BENCH_MOST_RANKS];
    for (int rank = 0; rank < self->ranks; rank++) {
        workers[rank] = (worker){.run = self, .rank = rank, .bench.gathers = self->gathers};
    }
    if (self->threads) {
        run_threads(self, workers);
    } else {
        run_processes(self, workers);
    }
    return atomic_load(&self->failed) ? error_copy(error, &self->failure) : WSYNC_OK;
}

/* weightsync bench collectives: starts the ranks, and prints what they measured. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "bench/commands/bench_collectives_run.h"
#include "cli/options.h"
#include "cli/output.h"
#include "cli/trial/local_job.h"
#include "common/base/memory.h"
#include "common/settings/settings.h"

#define MOST_ELEMENTS (INT64_C(1) << 30)

static const command_flag flags[] = {
    {"world-size", "N", "how many ranks to start (2)", false},
    {"one-process", NULL, "the ranks are threads of one process", false},
    {"collective", "NAME", "all_reduce or all_gather (all_reduce)", false},
    {"dtype", "DTYPE", "float32, float16 or bfloat16 (each in turn)", false},
    {"elements", "N", "the length of each rank's input (seven from 512 to 2097152)", false},
    {"registered", NULL, "the tensors lie in a shared buffer", false},
    {"algorithm", "NAME", "auto, one-shot, two-shot or, on GPUs, nccl (auto)", false},
    {"json", NULL, "print the results as one JSON object", false},
    {0},
};

static const char *const collectives[] = {"all_reduce", "all_gather", NULL};
static const char *const algorithms[] = {[ALGORITHM_AUTO] = "auto",
                                         [ALGORITHM_ONE_SHOT] = "one-shot",
                                         [ALGORITHM_TWO_SHOT] = "two-shot",
                                         [ALGORITHM_NCCL] = "nccl",
                                         NULL};

static wsync_status list_rows(bench_run *self, const options *given, wsync_error *error) {
    wsync_dtype dtype = 0;
    int64_t count = 0;
    TRY(options_dtype(given, "dtype", &dtype, error));
    TRY(options_integer(given, "elements", 1, MOST_ELEMENTS, &count, error));
    for (int i = 0; i < BENCH_USUAL_DTYPES; i++) {
        bool is_chosen = !dtype || dtype == bench_usual_dtypes[i];
        for (int j = 0; is_chosen && j < (count ? 1 : BENCH_USUAL_COUNTS); j++) {
            self->rows[self->row_count++] =
                (bench_row){bench_usual_dtypes[i], count ? count : bench_usual_counts[j], 0, 0};
        }
    }
    return WSYNC_OK;
}

static wsync_status configure(bench_run *self, const options *given, wsync_error *error) {
    int64_t ranks = 2;
    int collective = 0;
    int algorithm = ALGORITHM_AUTO;
    TRY(options_integer(given, "world-size", 1, BENCH_MOST_RANKS, &ranks, error));
    TRY(options_word(given, "collective", collectives, &collective, error));
    TRY(options_word(given, "algorithm", algorithms, &algorithm, error));
    TRY(list_rows(self, given, error));
    self->ranks = (int)ranks;
    self->threads = options_has(given, "one-process");
    self->registered = options_has(given, "registered");
    self->gathers = collective == 1;
    self->tuning.algorithm = (group_algorithm)algorithm;
    options_warn_of_unread(given, WSYNC_ROLE_GROUP);
    local_endpoint endpoint = local_job_endpoint();
    /* The ranks are all here, whatever job this command was started in. */
    unsetenv("MASTER_ADDR");
    for (int rank = 0; rank < self->ranks; rank++) {
        TRY(options_settings(given, WSYNC_ROLE_GROUP, &self->settings[rank], error));
        TRY(local_job_place(self->settings[rank], (size_t)rank, (size_t)self->ranks, error));
        if (settings_values(self->settings[rank])->endpoint_is_default) {
            TRY(wsync_settings_set(self->settings[rank], "endpoint", endpoint.name, error));
        }
    }
    return WSYNC_OK;
}

static void print_text(const bench_run *self) {
    bool has_floor = self->rows[0].floor_seconds > 0;
    output_line("collective     %s, out of place%s, algorithm %s", collectives[self->gathers],
                self->registered ? " in a shared buffer" : "", algorithms[self->tuning.algorithm]);
    if (self->cards == 0) {
        output_line("ranks          %d %s on the CPU", self->ranks,
                    self->threads ? "threads" : "processes");
    } else {
        output_line("ranks          %d %s on %d x %s, replaying graphs", self->ranks,
                    self->threads ? "threads" : "processes", self->cards, self->card_name);
    }
    if (self->cards > 0 && self->cards < self->ranks && !self->threads) {
        output_line(
            "note           processes take turns on a card; --one-process runs ranks at once");
    }
    output_line("%-10s %10s %10s %10s%s", "dtype", "elements", "us", "GB/s",
                has_floor ? "   floor us      ratio" : "");
    for (size_t i = 0; i < self->row_count; i++) {
        const bench_row *row = &self->rows[i];
        double bytes = (double)row->count * wsync_dtype_bits(row->dtype) / 8;
        char floor[32] = "";
        if (has_floor) {
            snprintf(floor, sizeof floor, " %10.2f %10.2f", row->floor_seconds * 1e6,
                     row->seconds / row->floor_seconds);
        }
        output_line("%-10s %10" PRId64 " %10.2f %10.2f%s", wsync_dtype_name(row->dtype), row->count,
                    row->seconds * 1e6, bytes / row->seconds / 1e9, floor);
    }
    output_line("verified       every element on every rank, at each size");
}

static wsync_status print_json(const bench_run *self, wsync_error *error) {
    json_t *rows = json_array();
    for (size_t i = 0; i < self->row_count; i++) {
        const bench_row *row = &self->rows[i];
        json_t *floor = row->floor_seconds > 0 ? json_real(row->floor_seconds) : json_null();
        json_array_append_new(rows,
                              json_pack("{ss sI sf so}", "dtype", wsync_dtype_name(row->dtype),
                                        "elements", (json_int_t)row->count, "seconds", row->seconds,
                                        "floor_seconds", floor));
    }
    /* clang-format off */
    return output_json(json_pack(
        "{ss ss si sb sb si ss? so sb}",
        "collective", collectives[self->gathers],
        "algorithm", algorithms[self->tuning.algorithm],
        "world_size", self->ranks,
        "one_process", self->threads,
        "registered", self->registered,
        "gpu_count", self->cards,
        "gpu", self->cards > 0 ? self->card_name : NULL,
        "results", rows,
        "verified", true), error); /* a difference would have failed the command */
    /* clang-format on */
}

static wsync_status run_benchmark(const options *given, wsync_error *error) {
    bench_run *self =
        mmap(NULL, sizeof *self, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (self == MAP_FAILED) {
        return error_no_memory(error);
    }
    wsync_status status = configure(self, given, error);
    if (status == WSYNC_OK) {
        status = bench_run_ranks(self, error);
    }
    if (status == WSYNC_OK && options_has(given, "json")) {
        status = print_json(self, error);
    } else if (status == WSYNC_OK) {
        print_text(self);
    }
    for (int rank = 0; rank < self->ranks; rank++) {
        wsync_settings_destroy(self->settings[rank]);
    }
    munmap(self, sizeof *self);
    return status;
}

const command bench_collectives_command = {
    .name = "bench collectives",
    .summary = "Time allreduce or allgather between ranks on this host",
    .flags = flags,
    .takes_settings = true,
    .run = run_benchmark,
};

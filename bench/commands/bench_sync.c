/* weightsync bench sync: times whole updates, beside a plain copy of as many bytes. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cli/output.h"
#include "cli/trial/floor.h"
#include "cli/trial/median.h"
#include "cli/trial/trial.h"
#include "common/base/size_label.h"
#include "common/device/device.h"

enum {
    DEFAULT_UPDATES = 7,
    MOST_UPDATES = 1000,
    MOST_LAYERS = 256,
    MOST_WIDTH = 65536
};

static const command_flag flags[] = {
    {"model", "NAME",
     "small, qwen3-0.6b, qwen3-8b, llama-3.1-8b or qwen3-30b-a3b (qwen3-8b between GPUs, else "
     "small)",
     false},
    {"layers", "N", "how many layers to take (all)", false},
    {"width", "N", "the width of each MLP or expert (the model's own)", false},
    {"updates", "N", "how many warm updates follow the first (7)", false},
    {"producers", "N", "how many ranks the producer has, each with its rows of every tensor (1)",
     false},
    {"tensor-parallel", NULL, "the consumers are one replica, each with its fused part", false},
    {"consumer-device", "DEVICE", "where consumers hold the model (as --device)", false},
    {"producer-dtype", "DTYPE", "bfloat16, or float32 to be cast to it (bfloat16)", false},
    {"transposed", NULL, "the producer holds its matrices column-major", false},
    {"snapshot", NULL, "publish without waiting, and time the trainer's stall too", false},
    {"json", NULL, "print the results as one JSON object", false},
    {0},
};

typedef struct benchmark {
    trial run;
    model_shape shape;
    model_storage source;
    char fp8[SETTINGS_TEXT_BYTES];
    bool is_atomic;
    int64_t updates;
    double floor_seconds;
    wsync_device snapshot_device;
    double snapshot_floor_seconds;
    peer_answer first;
    peer_answer last;
    update_times warm[MOST_UPDATES];
    update_times median;
    int64_t extra_gpu_bytes;
} benchmark;

static wsync_status choose_shape(benchmark *self, const options *given, const char *usual,
                                 wsync_error *error) {
    const char *name = options_text(given, "model");
    TRY(model_shape_find(name ? name : usual, &self->shape, error));
    TRY(options_integer(given, "layers", 0, MOST_LAYERS, &self->shape.layers, error));
    return options_integer(given, "width", 1, MOST_WIDTH, &self->shape.width, error);
}

static wsync_status configure(benchmark *self, const options *given, wsync_error *error) {
    self->updates = DEFAULT_UPDATES;
    TRY(options_integer(given, "updates", 1, MOST_UPDATES, &self->updates, error));
    TRY(choose_shape(self, given, "small", error));
    TRY(trial_configure(&self->run, given, error));
    memcpy(self->fp8, settings_values(self->run.producer_settings)->fp8, sizeof self->fp8);
    int64_t producers = 1;
    TRY(options_integer(given, "producers", 1, TEAM_MOST_PRODUCERS, &producers, error));
    self->run.producers = (size_t)producers;
    self->run.is_tensor_parallel = options_has(given, "tensor-parallel");
    self->is_atomic = settings_values(self->run.consumer_settings)->atomic;
    const char *device = options_text(given, "consumer-device");
    if (device) {
        TRY(wsync_settings_set(self->run.consumer_settings, "device", device, error));
    }
    self->run.order.snapshots = options_has(given, "snapshot");
    self->source.transposed = options_has(given, "transposed");
    self->source.dtype = WSYNC_BFLOAT16;
    TRY(options_dtype(given, "producer-dtype", &self->source.dtype, error));
    if (self->source.dtype == WSYNC_FLOAT16) {
        return error_usage(error, "--producer-dtype must be bfloat16 or float32");
    }
    /* The producer's `dtype`, unlike a consumer's `cast`, also halves what goes through a ring. */
    if (self->source.dtype == WSYNC_BFLOAT16 || options_has(given, "cast")) {
        return WSYNC_OK;
    }
    return wsync_settings_set(self->run.producer_settings, "dtype", "bfloat16", error);
}

static double median_field(const benchmark *self, size_t offset) {
    double values[MOST_UPDATES];
    for (int64_t i = 0; i < self->updates; i++) {
        memcpy(&values[i], (const char *)&self->warm[i] + offset, sizeof(double));
    }
    return median_of(values, (size_t)self->updates);
}

static wsync_status measure_snapshot_floor(benchmark *self, wsync_error *error) {
    trial *run = &self->run;
    bool on_cpu = settings_values(run->producer_settings)->snapshot_device == PLACEMENT_CPU;
    self->snapshot_device = on_cpu ? WSYNC_CPU : run->producer.device;
    return trial_floor(run, &self->shape, self->snapshot_device, &self->snapshot_floor_seconds,
                       error);
}

static wsync_status measure(benchmark *self, const options *given, wsync_error *error) {
    trial *run = &self->run;
    TRY(trial_start(run, error));
    if (run->producer.device != WSYNC_CPU && run->consumer.device != WSYNC_CPU) {
        TRY(choose_shape(self, given, "qwen3-8b", error));
    }
    TRY(run->order.snapshots ? measure_snapshot_floor(self, error) : WSYNC_OK);
    wsync_status status = trial_load(run, &self->shape, &self->source, &self->floor_seconds, error);
    if (status == WSYNC_ERR_OUT_OF_MEMORY) {
        error_add_context(error, "%s of %s does not fit at each end; take fewer --layers",
                          size_label_of((double)run->bytes).text, self->shape.name);
    }
    TRY(status);
    TRY(trial_update(run, 1, &self->first, error));
    for (int64_t i = 0; i < self->updates; i++) {
        TRY(trial_update(run, 2 + i, &self->last, error));
        self->warm[i] = self->last.times;
    }
    self->median = (update_times){
        median_field(self, offsetof(update_times, seconds)),
        median_field(self, offsetof(update_times, waiting_seconds)),
        median_field(self, offsetof(update_times, planning_seconds)),
        median_field(self, offsetof(update_times, copying_seconds)),
        median_field(self, offsetof(update_times, stall_seconds)),
        median_field(self, offsetof(update_times, pause_seconds)),
    };
    return trial_extra_gpu_memory(run, &self->extra_gpu_bytes, error);
}

static void print_times(const benchmark *self, const char *label, const update_times *times) {
    output_line("%-14s %10.2f %10.2f %10.2f %10.2f %10.1f", label, times->seconds * 1e3,
                times->waiting_seconds * 1e3, times->planning_seconds * 1e3,
                times->copying_seconds * 1e3, (double)self->run.bytes / times->seconds / 1e9);
}

static void print_text(const benchmark *self) {
    const trial *run = &self->run;
    output_line("model          %s, %" PRId64 " layers: %zu tensors, %s", self->shape.name,
                self->shape.layers, run->tensors, size_label_of((double)run->bytes).text);
    output_line("producer       %s, %s%s", trial_describe_end(&run->producer).text,
                wsync_dtype_name(self->source.dtype),
                self->source.transposed ? ", transposed" : "");
    output_line("consumers      %zu on %s, bfloat16%s%s", run->consumers,
                trial_describe_end(&run->consumer).text, self->fp8[0] ? ", but FP8 for " : "",
                self->fp8);
    if (run->producers > 1 || run->is_tensor_parallel) {
        output_line("shards         from %zu rank%s into %s, at most %s for each consumer",
                    run->producers, run->producers > 1 ? "s" : "",
                    run->is_tensor_parallel ? "one tensor-parallel replica" : "whole tensors",
                    size_label_of((double)self->last.most_received).text);
    }
    output_line("transport      %s", self->last.transport);
    if (self->last.passed_over[0]) {
        output_line("passed over    %s", self->last.passed_over);
    }
    output_line("%-14s %10s %10s %10s %10s %10s", "", "total ms", "waiting", "planning", "copying",
                "GB/s");
    print_times(self, "first update", &self->first.times);
    print_times(self, "warm, median", &self->median);
    output_line("%-14s %10.2f %43.1f", "floor", self->floor_seconds * 1e3,
                (double)run->bytes / self->floor_seconds / 1e9);
    output_line("ratio          %.2f times the floor (%s)",
                self->median.seconds / self->floor_seconds,
                floor_method(run->producer.device, run->consumer.device));
    if (run->order.snapshots) {
        output_line("trainer stall  %.2f ms, %.2f times %.2f ms (%s); %.2f ms at first",
                    self->median.stall_seconds * 1e3,
                    self->median.stall_seconds / self->snapshot_floor_seconds,
                    self->snapshot_floor_seconds * 1e3,
                    floor_method(run->producer.device, self->snapshot_device),
                    self->first.times.stall_seconds * 1e3);
    }
    if (self->is_atomic) {
        output_line("engine's pause %.2f ms, %.2f times the floor (%.2f ms the first time)",
                    self->median.pause_seconds * 1e3,
                    self->median.pause_seconds / self->floor_seconds,
                    self->first.times.pause_seconds * 1e3);
    }
    if (run->producer.device != WSYNC_CPU || run->consumer.device != WSYNC_CPU) {
        output_line("GPU memory     %.0f MiB extra", (double)self->extra_gpu_bytes / (1 << 20));
    }
    output_line("verified       every element on every consumer, after each of %" PRId64 " updates",
                self->updates + 1);
}

static json_t *times_json(const update_times *times) {
    return json_pack("{sf sf sf sf}", "seconds", times->seconds, "waiting_seconds",
                     times->waiting_seconds, "planning_seconds", times->planning_seconds,
                     "copying_seconds", times->copying_seconds);
}

static json_t *end_json(const trial_end *end, wsync_dtype dtype, bool transposed) {
    return json_pack("{ss ss? ss sb}", "device", device_name(end->device).text, "gpu",
                     end->device == WSYNC_CPU ? NULL : end->device_model, "dtype",
                     wsync_dtype_name(dtype), "transposed", transposed);
}

static json_t *stall_json(const benchmark *self) {
    if (!self->run.order.snapshots) {
        return json_null();
    }
    return json_pack("{sf sf sf ss sf}", "first_seconds", self->first.times.stall_seconds,
                     "seconds", self->median.stall_seconds, "floor_seconds",
                     self->snapshot_floor_seconds, "floor_method",
                     floor_method(self->run.producer.device, self->snapshot_device), "ratio",
                     self->median.stall_seconds / self->snapshot_floor_seconds);
}

static json_t *pause_json(const benchmark *self) {
    return !self->is_atomic
               ? json_null()
               : json_pack("{sf sf sf}", "first_seconds", self->first.times.pause_seconds,
                           "seconds", self->median.pause_seconds, "ratio",
                           self->median.pause_seconds / self->floor_seconds);
}

static wsync_status print_json(const benchmark *self, wsync_error *error) {
    const trial *run = &self->run;
    json_t *each = json_array();
    for (int64_t i = 0; i < self->updates; i++) {
        json_array_append_new(each, json_real(self->warm[i].seconds));
    }
    /* clang-format off */
    return output_json(json_pack(
        "{ss sI sI sI sI sI so so so sI sb sI sI ss so so so so sf ss sf so sI so sb}",
        "model", self->shape.name,
        "layers", (json_int_t)self->shape.layers,
        "width", (json_int_t)self->shape.width,
        "tensors", (json_int_t)run->tensors,
        "bytes", (json_int_t)run->bytes,
        "wire_bytes", (json_int_t)self->last.wire_bytes,
        "producer", end_json(&run->producer, self->source.dtype, self->source.transposed),
        "consumer", end_json(&run->consumer, WSYNC_BFLOAT16, false),
        "fp8", output_json_text(self->fp8),
        "producers", (json_int_t)run->producers,
        "tensor_parallel", run->is_tensor_parallel,
        "most_received_bytes", (json_int_t)self->last.most_received,
        "consumers", (json_int_t)run->consumers,
        "transport", self->last.transport,
        "passed_over", output_json_text(self->last.passed_over),
        "first", times_json(&self->first.times),
        "warm", times_json(&self->median),
        "each_warm_seconds", each,
        "floor_seconds", self->floor_seconds,
        "floor_method", floor_method(run->producer.device, run->consumer.device),
        "ratio", self->median.seconds / self->floor_seconds,
        "pause", pause_json(self),
        "extra_gpu_bytes", (json_int_t)self->extra_gpu_bytes,
        "stall", stall_json(self),
        "verified", true), error); /* a difference would have failed the command */
    /* clang-format on */
}

static wsync_status run_benchmark(const options *given, wsync_error *error) {
    benchmark self = {0};
    wsync_status status = configure(&self, given, error);
    if (status == WSYNC_OK) {
        status = measure(&self, given, error);
    }
    trial_close(&self.run);
    TRY(status);
    if (options_has(given, "json")) {
        return print_json(&self, error);
    }
    print_text(&self);
    return WSYNC_OK;
}

const command bench_sync_command = {
    .name = "bench sync",
    .summary = "Time updates between real processes, beside a plain copy of as many bytes",
    .flags = flags,
    .takes_settings = true,
    .run = run_benchmark,
};

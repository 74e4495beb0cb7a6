#include "bench/commands/bench_collectives_rank.h"

#include <inttypes.h>
#include <stdlib.h>

#include "cli/trial/median.h"
#include "common/base/memory.h"
#include "common/device/device.h"
#include "kernels/cpu/copy_loops.h"

#define BATCH_SECONDS 0.004

enum {
    BATCHES = 11,
    PERIOD = 251, /* of the elements */
    PAGE_BYTES = 4096
};

const wsync_dtype bench_usual_dtypes[] = {WSYNC_FLOAT32, WSYNC_FLOAT16, WSYNC_BFLOAT16};
const int64_t bench_usual_counts[] = {512, 4096, 32768, 262144, 524288, 1048576, 2097152};

static int64_t parts_of_output(const bench_rank *self) {
    return self->gathers ? wsync_group_world_size(self->group) : 1;
}

wsync_status bench_rank_open(bench_rank *self, int64_t largest, bool registered,
                             wsync_error *error) {
    uint64_t input_size = round_up((uint64_t)largest * sizeof(float), PAGE_BYTES);
    uint64_t output_size = input_size * (uint64_t)parts_of_output(self);
    self->staging = malloc(output_size);
    if (!self->staging) {
        return error_no_memory(error);
    }
    if (self->device != WSYNC_CPU) {
        TRY(device_gpus()->stream_create(self->device, &self->stream, error));
    }
    void *memory = NULL;
    if (registered) {
        const wsync_shared_buffer *buffer = NULL;
        TRY(wsync_group_shared_buffer(self->group, self->device, input_size + output_size, &buffer,
                                      error));
        memory = buffer->pointers[wsync_group_rank(self->group)];
    } else if (self->device != WSYNC_CPU) {
        TRY(device_gpus()->ops.allocate(self->device, input_size + output_size, &memory, error));
    } else if (!(memory = aligned_alloc(PAGE_BYTES, input_size + output_size))) {
        return error_no_memory(error);
    }
    self->memory = registered ? NULL : memory;
    self->input = (wsync_view){.struct_size = sizeof self->input,
                               .data = memory,
                               .device = self->device,
                               .ndim = 1,
                               .shape = &self->counts[0]};
    self->output = self->input;
    self->output.data = (char *)memory + input_size;
    self->output.shape = &self->counts[1];
    return wsync_group_prepare(self->group, self->device, error);
}

void bench_rank_close(bench_rank *self) {
    if (self->device == WSYNC_CPU) {
        free(self->memory);
    } else if (self->stream) {
        device_gpus()->ops.release(self->device, self->memory);
        device_gpus()->stream_destroy(self->device, self->stream);
    }
    free(self->staging);
}

static uint64_t size_of(const wsync_view *view) {
    return (uint64_t)view->shape[0] * wsync_dtype_bits(view->dtype) / 8;
}

/* One period of the sum of the inputs of ranks `first` up to `end`; gives its size. */
static size_t make_period(wsync_dtype dtype, int first, int end, char *period) {
    float values[PERIOD] = {0};
    for (int rank = first; rank < end; rank++) {
        for (int i = 0; i < PERIOD; i++) {
            values[i] += (float)(i * (rank + 1) % PERIOD % 5);
        }
    }
    if (dtype == WSYNC_FLOAT32) {
        memcpy(period, values, sizeof values);
        return sizeof values;
    }
    copy_portable_loops.cast(period, dtype == WSYNC_FLOAT16 ? COPY_FLOAT16 : COPY_BFLOAT16,
                             (const char *)values, COPY_FLOAT32, PERIOD);
    return sizeof values / 2;
}

static wsync_status copy(bench_rank *self, void *target, const void *source, uint64_t size,
                         wsync_error *error) {
    TRY(device_ops_of(self->device)->copy(self->device, target, source, size, self->stream, error));
    return wsync_group_synchronize(self->group, self->stream, error);
}

wsync_status bench_rank_load(bench_rank *self, wsync_dtype dtype, int64_t count,
                             wsync_error *error) {
    self->input.dtype = self->output.dtype = dtype;
    self->counts[0] = count;
    self->counts[1] = count * parts_of_output(self);
    int rank = wsync_group_rank(self->group);
    char period[PERIOD * sizeof(float)];
    size_t period_size = make_period(dtype, rank, rank + 1, period);
    uint64_t size = size_of(&self->input);
    for (uint64_t at = 0; at < size; at += period_size) {
        memcpy(self->staging + at, period, SMALLER(period_size, size - at));
    }
    TRY(copy(self, self->input.data, self->staging, size, error));
    memset(self->staging, 0xff, size_of(&self->output));
    return copy(self, self->output.data, self->staging, size_of(&self->output), error);
}

wsync_status bench_rank_verify(bench_rank *self, wsync_error *error) {
    TRY(copy(self, self->staging, self->output.data, size_of(&self->output), error));
    uint64_t size = size_of(&self->input);
    for (int part = 0; part < parts_of_output(self); part++) {
        char period[PERIOD * sizeof(float)];
        int end = self->gathers ? part + 1 : wsync_group_world_size(self->group);
        size_t period_size = make_period(self->input.dtype, part, end, period);
        const char *found = self->staging + (uint64_t)part * size;
        for (uint64_t at = 0; at < size; at += period_size) {
            if (memcmp(found + at, period, SMALLER(period_size, size - at)) != 0) {
                return error_set(error, WSYNC_ERR_CORRUPT, "the result of %" PRId64 " %s is wrong",
                                 self->counts[0], wsync_dtype_name(self->input.dtype));
            }
        }
    }
    return WSYNC_OK;
}

wsync_status bench_rank_call(void *context, wsync_error *error) {
    bench_rank *self = context;
    return self->gathers ? wsync_group_all_gather(self->group, &self->input, &self->output, 0,
                                                  self->stream, error)
                         : wsync_group_all_reduce(self->group, &self->input, &self->output,
                                                  WSYNC_SUM, self->stream, error);
}

static wsync_status time_batch(bench_rank *self, bench_step step, void *context, int64_t steps,
                               double *seconds, wsync_error *error) {
    TRY(wsync_group_barrier(self->group, error));
    int64_t start = clock_now();
    for (int64_t i = 0; i < steps; i++) {
        TRY(step(context, error));
    }
    TRY(wsync_group_synchronize(self->group, self->stream, error));
    int64_t duration = clock_now() - start;
    wsync_view slowest = {.struct_size = sizeof slowest, .data = &duration, .dtype = WSYNC_INT64};
    TRY(wsync_group_all_reduce(self->group, &slowest, NULL, WSYNC_MAX, NULL, error));
    *seconds = clock_seconds(duration) / (double)steps;
    return WSYNC_OK;
}

wsync_status bench_rank_time(bench_rank *self, bench_step step, void *context, double *seconds,
                             wsync_error *error) {
    enum {
        WARM_BATCHES = 3
    };
    double times[BATCHES];
    int64_t steps = 1;
    for (int i = 0; i < WARM_BATCHES; i++) {
        TRY(time_batch(self, step, context, steps, &times[0], error));
        steps = 1 + (int64_t)(BATCH_SECONDS / LARGER(times[0], 1e-7));
    }
    for (int i = 0; i < BATCHES; i++) {
        TRY(time_batch(self, step, context, steps, &times[i], error));
    }
    *seconds = median_of(times, BATCHES);
    return WSYNC_OK;
}

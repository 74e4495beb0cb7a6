/* Tensors that fill their allocations exactly, so that `compute-sanitizer --tool memcheck` sees any
 * stray access. The ranks are processes, because it may run a process's kernels one at a time. */
#include <inttypes.h>

#include "common/device/cuda_context.h"
#include "tests/common/collective/team.h"

/* From under one pack to several segments of the workspace. */
static const int64_t counts[] = {1, 7, 4099, 70001, 2200003};

static int32_t value_of(int rank, int64_t index) {
    return (int32_t)index * (rank + 1);
}

/* The device layer would round the size up. */
static wsync_view new_vector(member *self, const int64_t *count) {
    void *data = NULL;
    expect(cudaMalloc(&data, (size_t)*count * sizeof(int32_t)) == cudaSuccess, "out of memory");
    return member_vector(self, data, WSYNC_INT32, count);
}

static void load(member *self, const wsync_view *tensor) {
    int32_t *values = (int32_t *)self->staging;
    for (int64_t i = 0; i < tensor->shape[0]; i++) {
        values[i] = value_of(self->rank, i);
    }
    member_write(self, tensor->data, values, (uint64_t)tensor->shape[0] * sizeof *values);
}

static const int32_t *fetch(member *self, const wsync_view *tensor) {
    expect_ok(wsync_group_synchronize(self->group, self->stream, &self->error));
    member_read(self, self->staging, tensor->data, (uint64_t)tensor->shape[0] * sizeof(int32_t));
    return (const int32_t *)self->staging;
}

static void reduce(member *self, const wsync_view *input, const wsync_view *output) {
    load(self, input);
    expect_ok(
        wsync_group_all_reduce(self->group, input, output, WSYNC_SUM, self->stream, &self->error));
    const int32_t *found = fetch(self, output);
    for (int64_t i = 0; i < input->shape[0]; i++) {
        expect(found[i] == i * self->ranks * (self->ranks + 1) / 2, "sum %" PRId64 " is wrong", i);
    }
}

static void gather(member *self, const wsync_view *input) {
    int64_t count = input->shape[0];
    int64_t total = count * self->ranks;
    wsync_view output = new_vector(self, &total);
    load(self, input);
    expect_ok(wsync_group_all_gather(self->group, input, &output, 0, self->stream, &self->error));
    const int32_t *found = fetch(self, &output);
    for (int64_t i = 0; i < total; i++) {
        expect(found[i] == value_of((int)(i / count), i % count), "%" PRId64 " is misplaced", i);
    }
    testbed_release(self->device, output.data);
}

static void broadcast(member *self, const wsync_view *tensor) {
    load(self, tensor);
    expect_ok(wsync_group_broadcast(self->group, tensor, 1, self->stream, &self->error));
    const int32_t *found = fetch(self, tensor);
    for (int64_t i = 0; i < tensor->shape[0]; i++) {
        expect(found[i] == value_of(1, i), "element %" PRId64 " is not the source's", i);
    }
}

static void reduce_a_shared_buffer(member *self) {
    int64_t count = 70004;
    const wsync_shared_buffer *buffer = NULL;
    wsync_view shared = new_vector(self, &count);
    expect_ok(wsync_group_register(self->group, self->device, shared.data,
                                   (uint64_t)count * sizeof(int32_t), &buffer, &self->error));
    wsync_view own = new_vector(self, &count);
    reduce(self, &shared, &own);
    reduce(self, &shared, &shared);
    testbed_release(self->device, own.data);
    expect_ok(wsync_group_free(self->group, buffer, &self->error));
    testbed_release(self->device, shared.data);
}

static void fill_allocations(member *self) {
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        wsync_view input = new_vector(self, &counts[i]);
        wsync_view output = new_vector(self, &counts[i]);
        reduce(self, &input, &output);
        gather(self, &input);
        broadcast(self, &input);
        testbed_release(self->device, input.data);
        testbed_release(self->device, output.data);
    }
    reduce_a_shared_buffer(self);
}

START_TEST(every_algorithm_stays_inside_its_tensors) {
    static const group_algorithm algorithms[] = {ALGORITHM_ONE_SHOT, ALGORITHM_TWO_SHOT,
                                                 ALGORITHM_AUTO};
    team_run((team){fill_allocations, 2 + _i % 2, .device = WSYNC_CUDA(0), .arena_size = 32 << 20,
                    .tuning = {algorithms[_i]}});
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_gpu_case(suite, "bounds", 1);
    tcase_add_loop_test(tests, every_algorithm_stays_inside_its_tensors, 0, 3);
}

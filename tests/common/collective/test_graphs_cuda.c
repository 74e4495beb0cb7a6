/* Collectives that are captured in CUDA graphs, or ordered by streams. */
#include <signal.h>

#include "common/device/cuda_context.h"
#include "tests/common/collective/exercise.h"

#define GPU WSYNC_CUDA(0)
#define MEBIBYTE (1 << 20)
#define expect_cuda(call) expect_ok(cuda_status(call, self->device, "go on", &self->error))

static void begin_capture(member *self) {
    expect_cuda(cudaStreamBeginCapture(self->stream, cudaStreamCaptureModeThreadLocal));
}

static cudaGraphExec_t end_capture(member *self) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t made = NULL;
    expect_cuda(cudaStreamEndCapture(self->stream, &graph));
    expect_cuda(cudaGraphInstantiate(&made, graph, 0));
    expect_cuda(cudaGraphDestroy(graph));
    expect_cuda(cudaGraphUpload(made, self->stream));
    team_barrier(self);
    return made;
}

static void replay_with_new_inputs(member *self) {
    const wsync_shared_buffer *buffer = NULL;
    char *own = testbed_allocate(self->device, 16 * MEBIBYTE);
    char *shared = own + 8 * MEBIBYTE;
    if (!self->team->tuning.apart) {
        expect_ok(wsync_group_shared_buffer(self->group, self->device, 8 * MEBIBYTE, &buffer,
                                            &self->error));
        shared = buffer->pointers[self->rank];
    }
    expect_ok(wsync_group_prepare(self->group, self->device, &self->error));
    reduce_case calls[] = {
        {WSYNC_BFLOAT16, WSYNC_SUM, 512, .in_place = true, .input = own + 256},
        {WSYNC_FLOAT16, WSYNC_MAX, 40001, .in_place = true, .input = own + MEBIBYTE + 2},
        {WSYNC_FLOAT32, WSYNC_SUM, 1000000, .in_place = true, .input = own + 2 * MEBIBYTE},
        {WSYNC_FLOAT32, WSYNC_SUM, 1000000, .in_place = true, .input = shared + 256},
    };
    begin_capture(self);
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        expect_ok(exercise_call(self, &calls[i]));
    }
    cudaGraphExec_t graph = end_capture(self);
    for (uint64_t round = 0; round < (uint64_t)self->team->variant; round++) {
        for (size_t i = 0; i < COUNT_OF(calls); i++) {
            calls[i].seed = round * COUNT_OF(calls) + i;
            exercise_load(self, &calls[i]);
        }
        expect_cuda(cudaGraphLaunch(graph, self->stream));
        for (uint64_t eager = 0; eager < round % 3; eager++) {
            exercise_any(self, round * 3 + eager, 100000);
        }
        for (size_t i = 0; i < COUNT_OF(calls); i++) {
            exercise_verify(self, &calls[i]);
        }
    }
    team_barrier(self);
    expect_cuda(cudaGraphExecDestroy(graph));
    testbed_release(self->device, own);
}

START_TEST(replays_with_new_inputs_mix_with_eager_calls) {
    static const team teams[] = {
        {replay_with_new_inputs, 2, true, GPU, .variant = 30},
        {replay_with_new_inputs, 8, true, GPU, .variant = 30},
        {replay_with_new_inputs, 2, false, GPU, .variant = 10},
        {replay_with_new_inputs, 2, false, GPU, .tuning = {.apart = true}, .variant = 5},
    };
    team plan = teams[_i];
    plan.arena_size = 16 * MEBIBYTE;
    team_run(plan);
}
END_TEST

enum {
    CHAINED_CALLS = 12,
    CHAINED_COUNT = 300000,
    REPLAYS = 2000
};

/* Rank 0 starts late, so that the others could queue their later replays ahead of its first. */
static wsync_status replay_with_a_late_rank(member *self, bool in_step) {
    uint32_t *values = (uint32_t *)self->staging;
    for (uint32_t i = 0; i < CHAINED_COUNT; i++) {
        values[i] = i;
    }
    member_write(self, self->arena, values, sizeof *values * CHAINED_COUNT);
    expect_ok(wsync_group_prepare(self->group, self->device, &self->error));
    begin_capture(self);
    for (int call = 0; call < CHAINED_CALLS; call++) {
        expect_ok(exercise_call(self, &(reduce_case){WSYNC_INT32, WSYNC_SUM, CHAINED_COUNT >> call,
                                                     .in_place = true, .input = self->arena}));
    }
    cudaGraphExec_t graph = end_capture(self);
    clock_sleep(self->rank == 0 ? 200 * MILLISECOND : 0);
    for (int replay = 0; replay < REPLAYS; replay++) {
        expect_cuda(cudaGraphLaunch(graph, self->stream));
        if (in_step) {
            expect_ok(wsync_group_barrier(self->group, &self->error));
        }
    }
    wsync_status status = wsync_group_synchronize(self->group, self->stream, &self->error);
    team_barrier(self);
    expect_cuda(cudaGraphExecDestroy(graph));
    return status;
}

static void verify_replays(member *self) {
    uint32_t *values = (uint32_t *)self->staging;
    member_read(self, values, self->arena, sizeof *values * CHAINED_COUNT);
    for (uint32_t i = 0; i < CHAINED_COUNT; i += 1 + i / 256) {
        uint32_t expected = i;
        for (int call = 0; call < REPLAYS * CHAINED_CALLS; call++) {
            /* The ranks are odd in number, so the sums never wrap to zero. */
            expected *= i < (uint32_t)CHAINED_COUNT >> call % CHAINED_CALLS ? self->ranks : 1;
        }
        expect(values[i] == expected, "element %u is wrong", (unsigned)i);
    }
}

static void replay_in_step(member *self) {
    expect_ok(replay_with_a_late_rank(self, true));
    verify_replays(self);
}

START_TEST(threads_that_meet_after_each_replay_wait_for_a_late_one) {
    team_run((team){replay_in_step, 7, true, GPU, .timeout = "3s", .queues = _i == 0 ? "32" : "1"});
}
END_TEST

/* They stall if the driver puts their streams in one queue, which is for it to choose. */
static void replay_freely(member *self) {
    wsync_status status = replay_with_a_late_rank(self, false);
    if (status == WSYNC_OK) {
        verify_replays(self);
    } else {
        expect((status == WSYNC_ERR_TIMEOUT || status == WSYNC_ERR_PEER) &&
                   strstr(self->error.message, "kept rank"),
               "%s: %s", wsync_status_name(status), self->error.message);
    }
}

START_TEST(threads_that_replay_ahead_of_a_late_one_get_the_result_or_a_timeout) {
    team_run((team){replay_freely, 7, true, GPU, .timeout = "2s", .queues = _i == 0 ? "32" : "1"});
}
END_TEST

static void capture_too_soon(member *self) {
    reduce_case call = {WSYNC_FLOAT32, WSYNC_SUM, .count = 100};
    begin_capture(self);
    expect_failure(exercise_call(self, &call), WSYNC_ERR_INVALID, "before capturing");
    cudaGraph_t graph = NULL;
    expect_cuda(cudaStreamEndCapture(self->stream, &graph));
    expect_cuda(cudaGraphDestroy(graph));
    exercise_reduce(self, call);
}

START_TEST(a_capture_before_the_group_is_prepared_is_refused) {
    team_run((team){capture_too_soon, 2, true, .device = GPU});
}
END_TEST

static void write_late(member *self) {
    reduce_case call = {WSYNC_INT32, WSYNC_SUM,        200000,
                        5,           .in_place = true, .input = self->arena + 256};
    reduce_case source = call;
    source.input += 2 * MEBIBYTE;
    expect_ok(wsync_group_prepare(self->group, self->device, &self->error));
    exercise_load(self, &source);
    if (self->rank == 1) {
        testbed_queue_delay(self->device, self->stream, 100 * MILLISECOND);
    }
    testbed_queue_copy(self->device, self->stream, self->arena, source.input - 256, MEBIBYTE);
    expect_ok(exercise_call(self, &call));
    exercise_verify(self, &call);
}

START_TEST(a_call_follows_the_work_on_its_stream) {
    team_run((team){write_late, 3, true, .device = GPU});
}
END_TEST

/* A replay does not pass through the library, so only the GPU's own deadlines can end it. */
static void replay_alone(member *self) {
    reduce_case call = {WSYNC_FLOAT32, WSYNC_SUM, .count = 1000};
    exercise_reduce(self, call);
    begin_capture(self);
    expect_ok(exercise_call(self, &call));
    cudaGraphExec_t graph = end_capture(self);
    if (self->rank == 1 && self->team->killed) {
        raise(SIGKILL);
    } else if (self->rank == 0) {
        expect_cuda(cudaGraphLaunch(graph, self->stream));
        testbed_synchronize(self->device, self->stream);
        expect_failure(wsync_group_synchronize(self->group, self->stream, &self->error),
                       self->team->killed ? WSYNC_ERR_PEER : WSYNC_ERR_TIMEOUT,
                       self->team->killed ? "rank 1 has died" : "kept rank 0 waiting");
    }
    if (!self->team->killed) {
        team_barrier(self);
    }
    expect_cuda(cudaGraphExecDestroy(graph));
}

START_TEST(a_replay_ends_when_its_peer_dies_or_never_comes) {
    bool dies = _i % 2;
    team_run((team){replay_alone, 2, false, GPU, .tuning = {.apart = _i / 2},
                    .timeout = dies ? NULL : "3s", .killed = dies ? 1 << 1 : 0});
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_gpu_case(suite, "graphs", 1);
    tcase_add_loop_test(tests, replays_with_new_inputs_mix_with_eager_calls, 0, 4);
    tcase_add_test(tests, a_capture_before_the_group_is_prepared_is_refused);
    tcase_add_test(tests, a_call_follows_the_work_on_its_stream);
    tcase_add_loop_test(tests, a_replay_ends_when_its_peer_dies_or_never_comes, 0, 4);
    TCase *late = suite_gpu_case(suite, "late", 1);
    tcase_add_loop_test(late, threads_that_meet_after_each_replay_wait_for_a_late_one, 0, 2);
    tcase_add_loop_test(late, threads_that_replay_ahead_of_a_late_one_get_the_result_or_a_timeout,
                        0, 2);
}

/* A rank that dies, leaves, stalls or disagrees gives the others an error, and never a hang. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/collective/group.h"
#include "tests/common/collective/exercise.h"

/* What the ranks work with: shared memory, sockets, our kernels and NCCL. Threads on one card meet
 * on the host, so it takes processes to leave a failure for the kernels to find. */
static const team paths[] = {
    {.ranks = 4, .threads = true},
    {.ranks = 4, .threads = true, .tuning = {.apart = true}},
    {.ranks = 3, .threads = true, .device = WSYNC_CUDA(0)},
    {.ranks = 3, .device = WSYNC_CUDA(0)},
    {.ranks = 2, .device = WSYNC_CUDA(0), .tuning = {.apart = true}},
};
enum {
    HOST_PATHS = 2,
    LANES_PATH = 3,
    NCCL_PATH = 4
};

/* The ranks are threads only if both the path and `extra` allow it. */
static void run_on(int path, void (*body)(member *self), team extra) {
    extra.threads = extra.threads && paths[path].threads;
    extra.body = body;
    extra.ranks = paths[path].ranks;
    extra.device = paths[path].device;
    extra.tuning = paths[path].tuning;
    team_run(extra);
}

/* The call, and on a GPU the wait for it. */
static wsync_status reduce(member *self, int64_t count) {
    TRY(exercise_call(self, &(reduce_case){WSYNC_FLOAT32, WSYNC_SUM, count, .in_place = true}));
    return wsync_group_synchronize(self->group, self->stream, &self->error);
}

static void begin(member *self) {
    exercise_reduce(self, (reduce_case){WSYNC_FLOAT32, WSYNC_SUM, 1000, .seed = 1});
    team_barrier(self);
}

static void expect_lasting_failure(member *self, wsync_status status, const char *text) {
    expect_failure(reduce(self, 10), status, text);
    expect_failure(wsync_group_barrier(self->group, &self->error), status, text);
    expect(wsync_group_barrier(self->group, NULL) == status, "it needs an error to fail");
}

/* The team's timeout would give another status, so these failures are seen without it. */
static void lose_a_rank(member *self) {
    int victim = __builtin_ctz(self->team->killed);
    char name[32];
    snprintf(name, sizeof name, "rank %d has died", victim);
    begin(self);
    if (self->rank == victim) {
        clock_sleep(50 * MILLISECOND);
        raise(SIGKILL);
    }
    expect_failure(reduce(self, 300000), WSYNC_ERR_PEER, name);
    expect_lasting_failure(self, WSYNC_ERR_PEER, name);
}

START_TEST(a_killed_rank_is_named_by_all_others) {
    run_on(_i, lose_a_rank, (team){.killed = 1 << 1});
}
END_TEST

START_TEST(so_is_a_killed_rank_0) {
    run_on(_i, lose_a_rank, (team){.killed = 1 << 0});
}
END_TEST

static void lose_two_threads(member *self) {
    begin(self);
    if (self->rank >= 2) {
        clock_sleep(50 * MILLISECOND);
        raise(SIGKILL);
    }
    expect_lasting_failure(self, WSYNC_ERR_PEER, "has died");
}

START_TEST(threads_learn_that_a_process_of_other_threads_was_killed) {
    team_run((team){lose_two_threads, 4, .device = paths[_i].device, .tuning = paths[_i].tuning,
                    .per_process = 2, .killed = 1 << 1});
}
END_TEST

static void leave_early(member *self) {
    int leaver = self->team->variant;
    char name[32];
    snprintf(name, sizeof name, "rank %d has left", leaver);
    begin(self);
    reduce_case last = {WSYNC_BFLOAT16, WSYNC_SUM, 500000, .seed = 2};
    exercise_load(self, &last);
    expect_ok(exercise_call(self, &last));
    if (self->rank == leaver) {
        wsync_group_close(self->group);
        self->group = NULL;
    } else {
        exercise_verify(self, &last);
    }
    team_barrier(self);
    if (self->rank != leaver) {
        expect_lasting_failure(self, WSYNC_ERR_PEER, name);
    }
}

START_TEST(a_rank_that_leaves_lets_its_last_call_finish) {
    run_on(_i, leave_early, (team){.threads = true, .variant = 1});
}
END_TEST

START_TEST(so_does_rank_0_which_relays_the_results) {
    run_on(_i, leave_early, (team){.variant = 0});
}
END_TEST

static void disagree(member *self) {
    static const int64_t counts[][2] = {{20, 10}, {10, 400000}, {400001, 400000}, {0, 10}};
    const int64_t *count = counts[self->team->variant];
    const char *text = self->team->threads || self->team->tuning.apart ? "called all_reduce of"
                                                                       : "different calls";
    begin(self);
    expect_failure(reduce(self, count[self->rank != 1]), WSYNC_ERR_MISMATCH, text);
    expect_lasting_failure(self, WSYNC_ERR_MISMATCH, text);
}

START_TEST(another_size_fails_every_rank) {
    for (int variant = 0; variant < (_i == NCCL_PATH ? 1 : 4); variant++) {
        run_on(_i, disagree, (team){.variant = variant, .threads = true});
    }
}
END_TEST

static void make_another_call(member *self) {
    reduce_case usual = {WSYNC_FLOAT16, WSYNC_SUM, 64, .in_place = true};
    reduce_case odd = usual;
    odd.dtype = self->team->variant == 0 ? WSYNC_BFLOAT16 : odd.dtype;
    odd.reduction = self->team->variant == 1 ? WSYNC_MAX : odd.reduction;
    wsync_view tensor = member_vector(self, self->arena, usual.dtype, &usual.count);
    begin(self);
    wsync_status status =
        self->rank == 2 && self->team->variant == 2
            ? wsync_group_broadcast(self->group, &tensor, 0, self->stream, &self->error)
            : exercise_call(self, self->rank == 2 ? &odd : &usual);
    if (status == WSYNC_OK) {
        status = wsync_group_synchronize(self->group, self->stream, &self->error);
    }
    expect_failure(status, WSYNC_ERR_MISMATCH, "rank 2");
}

START_TEST(so_does_another_dtype_reduction_or_collective) {
    for (int variant = 0; variant < 3; variant++) {
        run_on(_i, make_another_call, (team){.variant = variant, .threads = true});
    }
}
END_TEST

static void stall(member *self) {
    begin(self);
    wsync_status status = self->rank == 1 ? WSYNC_OK : reduce(self, 1000);
    /* The first to give up tells the others. */
    expect(self->rank == 1 || ((status == WSYNC_ERR_TIMEOUT || status == WSYNC_ERR_PEER) &&
                               strstr(self->error.message, "rank 1 kept rank")),
           "%s: %s", wsync_status_name(status), self->error.message);
    team_barrier(self);
    while (wsync_group_synchronize(self->group, self->stream, NULL) == WSYNC_OK) {
        clock_sleep(MILLISECOND); /* until the late rank hears of it */
    }
    expect(reduce(self, 1000) != WSYNC_OK, "a late call succeeded");
}

START_TEST(a_rank_that_never_calls_is_named_after_the_timeout) {
    run_on(_i, stall, (team){.timeout = "1s", .threads = true});
}
END_TEST

static void *cancel_soon(void *group) {
    clock_sleep(100 * MILLISECOND);
    wsync_group_cancel(group);
    return NULL;
}

static void cancel_a_wait(member *self) {
    begin(self);
    if (self->rank == 0) {
        pthread_t canceller;
        pthread_create(&canceller, NULL, cancel_soon, self->group);
        expect_failure(reduce(self, 10), WSYNC_ERR_CANCELLED, "cancelled");
        pthread_join(canceller, NULL);
        expect_lasting_failure(self, WSYNC_ERR_CANCELLED, "cancelled");
    } else if (self->rank != 1) {
        expect_lasting_failure(self, WSYNC_ERR_PEER, "rank 0 failed: cancelled");
    }
    team_barrier(self);
}

START_TEST(a_cancel_ends_the_wait_of_every_rank) {
    run_on(_i, cancel_a_wait, (team){.threads = true});
}
END_TEST

static bool stop_when_told(void *context, const wsync_progress *progress) {
    (void)progress;
    return !*(bool *)context;
}

static void observe_a_wait(member *self) {
    bool stop = false;
    wsync_settings *given = team_settings(self);
    wsync_settings_set_observer(given, stop_when_told, &stop);
    expect_ok(group_open_tuned(given, self->team->tuning, &self->group, &self->error));
    wsync_settings_destroy(given);
    begin(self);
    stop = true;
    if (self->rank == 2) {
        expect_lasting_failure(self, WSYNC_ERR_CANCELLED, "cancelled");
    }
    team_barrier(self);
}

START_TEST(an_observer_can_end_a_wait) {
    run_on(_i, observe_a_wait, (team){.unopened = true, .threads = true});
}
END_TEST

/* How many System V segments the process has made that still exist. */
static int count_segments(pid_t maker) {
    FILE *list = fopen("/proc/sysvipc/shm", "r");
    ck_assert_ptr_nonnull(list);
    int count = 0;
    char line[512];
    while (fgets(line, sizeof line, list)) {
        char *rest = line;
        for (int column = 0; column < 4; column++) {
            strtoll(rest, &rest, 10);
        }
        count += strtol(rest, NULL, 10) == maker;
    }
    fclose(list);
    return count;
}

static pid_t *makers;

static void die_holding_memory(member *self) {
    const wsync_shared_buffer *buffer = NULL;
    expect_ok(wsync_group_shared_buffer(self->group, WSYNC_CPU, 1 << 20, &buffer, &self->error));
    makers[self->rank] = getpid();
    expect(count_segments(getpid()) > 0, "the test does not see the memory");
    team_barrier(self);
    raise(SIGKILL);
}

START_TEST(nothing_is_left_after_every_rank_is_killed) {
    makers = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    char name[32];
    snprintf(name, sizeof name, "test-killed-%d", (int)getpid());
    team_run((team){die_holding_memory, 3, .endpoint = name, .killed = 7});
    for (int rank = 0; rank < 3; rank++) {
        ck_assert_int_eq(count_segments(makers[rank]), 0);
    }
    team_run((team){begin, 3, .endpoint = name});
}
END_TEST

static void fork_a_worker(member *self) {
    pid_t child = fork();
    if (child == 0) {
        wsync_status status = wsync_group_barrier(self->group, &self->error);
        wsync_group_close(self->group);
        _exit(status == WSYNC_ERR_INVALID && strstr(self->error.message, "fork") ? 0 : 1);
    }
    int status = 0;
    expect(waitpid(child, &status, 0) == child && status == 0, "the child could use the group");
    begin(self);
}

START_TEST(a_forked_child_is_refused_and_does_no_harm) {
    team_run((team){fork_a_worker, .ranks = 2});
}
END_TEST

/* Rank 0 holds the lock of rank 1's thread, so that rank 1 arrives before it hears of the failure.
 */
static void come_too_late(member *self) {
    static event_loop *late;
    if (self->rank == 1) {
        late = &self->group->link.event_loop;
    }
    team_barrier(self);
    if (self->rank == 1) {
        team_barrier(self);
        expect(wsync_group_barrier(self->group, &self->error) != WSYNC_OK, "it passed alone");
        return;
    }
    event_loop_lock(late);
    expect(wsync_group_barrier(self->group, &self->error) != WSYNC_OK, "it passed alone");
    team_barrier(self);
    clock_sleep(100 * MILLISECOND);
    event_loop_unlock(late);
}

START_TEST(a_call_that_one_rank_gave_up_fails_on_a_rank_that_comes_late) {
    team_run((team){come_too_late, .ranks = 2, .threads = true, .timeout = "1"});
}
END_TEST

static void add_paths(TCase *tests, int first, int end) {
    int first_killed = first == HOST_PATHS ? LANES_PATH : first; /* which takes processes */
    tcase_add_loop_test(tests, a_killed_rank_is_named_by_all_others, first_killed, end);
    tcase_add_loop_test(tests, threads_learn_that_a_process_of_other_threads_was_killed, first,
                        SMALLER(end, LANES_PATH));
    tcase_add_loop_test(tests, a_rank_that_leaves_lets_its_last_call_finish, first, end);
    tcase_add_loop_test(tests, another_size_fails_every_rank, first, end);
    /* NCCL's calls meet on the host first, where the rest have been seen to work. */
    end = SMALLER(end, NCCL_PATH);
    tcase_add_loop_test(tests, so_is_a_killed_rank_0, first_killed, end);
    tcase_add_loop_test(tests, so_does_another_dtype_reduction_or_collective, first, end);
    tcase_add_loop_test(tests, a_rank_that_never_calls_is_named_after_the_timeout, first, end);
    tcase_add_loop_test(tests, a_cancel_ends_the_wait_of_every_rank, first, end);
    tcase_add_loop_test(tests, an_observer_can_end_a_wait, first, end);
}

void add_tests(Suite *suite) {
    TCase *host = suite_case(suite, "host");
    add_paths(host, 0, HOST_PATHS);
    tcase_add_loop_test(host, so_does_rank_0_which_relays_the_results, 0, HOST_PATHS);
    tcase_add_test(host, a_call_that_one_rank_gave_up_fails_on_a_rank_that_comes_late);
    tcase_add_test(host, nothing_is_left_after_every_rank_is_killed);
    tcase_add_test(host, a_forked_child_is_refused_and_does_no_harm);
    add_paths(suite_gpu_case(suite, "gpu", 1), HOST_PATHS, COUNT_OF(paths));
}

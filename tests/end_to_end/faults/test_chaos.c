/* Updates back to back, while processes are killed and stopped at random moments. TEST_SEED chooses
 * the moments, and TEST_FAULTS how many there are for each transport. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include "common/base/memory.h"
#include "tests/end_to_end/harness/nccl_spy.h"
#include "tests/end_to_end/harness/snapshots.h"

enum {
    ENGINES = 3,
    ATOMIC_ENGINE = 2,
    TIMEOUT_MS = 500,
    /* Added to a loop index. */
    BY_NCCL = 2 * REAL_GPU,
    BY_SNAPSHOTS = 2 * BY_NCCL
};

#define PATIENCE (90 * SECOND)

/* By a child process's place: the engines, and then the trainer. */
static struct {
    _Atomic bool is_over;
    _Atomic int64_t next_version;
    _Atomic uint64_t commits[ENGINES];
    _Atomic uint64_t failures;
    _Atomic int64_t longest_call; /* of a process that was not stopped in it */
    _Atomic uint64_t stops[ENGINES + 1];
} * shared;

static child_process *cast[ENGINES + 1];
static bool is_by_nccl;
static bool is_by_snapshots;
static size_t place; /* of the child process that is forked next */
static pid_t *processes;
static size_t process_count;

static wsync_status timed(child_process *self, child_process_step *call, wsync_error *error) {
    uint64_t stops = shared->stops[place];
    int64_t started_at = clock_now();
    wsync_status status = call(self, error);
    int64_t duration = stops == shared->stops[place] ? clock_now() - started_at : 0;
    shared->longest_call = LARGER(shared->longest_call, duration);
    return status;
}

/* At a pace that lets some through, and supersedes others at any stage. */
static wsync_status take_snapshot(child_process *self, wsync_error *error) {
    clock_sleep(self->script.version % 5 * MILLISECOND);
    return trainer_snapshot(self, error);
}

static wsync_status train(child_process *self, wsync_error *error) {
    while (!shared->is_over) {
        self->script.version = shared->next_version++;
        self->script.in =
            fixture.taken == GPU_DIRECT ? IN_REGISTER : self->script.version % WAYS_IN;
        /* Consumers may fail it, but never its own GPU. */
        if (timed(self, is_by_snapshots ? take_snapshot : trainer_publish, error) ==
            WSYNC_ERR_DEVICE) {
            return WSYNC_ERR_DEVICE;
        }
    }
    return WSYNC_OK;
}

static wsync_status apply_offer(child_process *self, wsync_error *error) {
    TRY(child_process_delay(self, error));
    return wsync_update_apply(self->own.update, self->own.stream, error);
}

/* Whatever becomes of an update, an engine that says it is ready holds that version. */
static wsync_status serve(child_process *self, wsync_error *error) {
    TRY(engine_bind(self, error));
    while (!shared->is_over) {
        wsync_status status =
            wsync_consumer_poll(self->own.consumer, 0.05, &self->own.update, error);
        /* An atomic engine's poll tells of the garbage that an aborted NCCL rank passed on. */
        TRY(is_by_nccl && status == WSYNC_ERR_CORRUPT ? WSYNC_OK : status);
        if (self->own.update == NULL) {
            continue;
        }
        bool has_committed = timed(self, apply_offer, error) == WSYNC_OK;
        if (wsync_consumer_state(self->own.consumer, &self->script.version) == WSYNC_READY) {
            TRY(engine_check(self, error));
        } else if (has_committed || place == ATOMIC_ENGINE) {
            error_add_context(error, "it holds no whole version");
            return WSYNC_ERR_INVALID;
        }
        shared->commits[place] += has_committed;
        shared->failures += !has_committed;
    }
    return WSYNC_OK;
}

static void enter(size_t taken) {
    char more[128];
    snprintf(more, sizeof more, "timeout=%dms accept_grace=100ms %s %s", TIMEOUT_MS,
             is_by_nccl ? "transport=nccl" : "", taken == ATOMIC_ENGINE ? "apply=atomic" : "");
    place = taken;
    child_process *self = cast[taken] =
        taken == ENGINES ? fixture_cast_trainer(more) : fixture_cast_engine(more);
    processes[process_count++] = self->process;
    if (is_by_nccl) {
        fixture_do(self, nccl_spy_plant);
    }
    fixture_do(self, taken == ENGINES ? trainer_open : engine_open);
    fixture_post(self, taken == ENGINES ? train : serve);
}

/* Every engine commits an update that started after this call. */
static void await_convergence(void) {
    uint64_t before[ENGINES];
    for (size_t i = 0; i < ENGINES; i++) {
        before[i] = shared->commits[i];
    }
    int64_t deadline = clock_now() + PATIENCE;
    for (size_t i = 0; i < ENGINES; i += shared->commits[i] >= before[i] + 2) {
        for (size_t j = 0; j <= ENGINES; j++) {
            if (sem_trywait(&cast[j]->ended) == 0) {
                ck_abort_msg("%s gave up: %s", cast[j]->name, cast[j]->seen.error.message);
            }
        }
        if (clock_now() > deadline) {
            ck_abort_msg("%s does not catch up", cast[i]->name);
        }
        clock_sleep(MILLISECOND);
    }
}

static void strike(unsigned *seed) {
    size_t victim = (size_t)rand_r(seed) % (ENGINES + 1);
    clock_sleep(rand_r(seed) % 20000 * MICROSECOND);
    if (rand_r(seed) % 2 == 0) {
        shared->stops[victim]++;
        fixture_signal(cast[victim], SIGSTOP);
        clock_sleep(rand_r(seed) % (2 * TIMEOUT_MS) * MILLISECOND);
        fixture_signal(cast[victim], SIGCONT);
        return;
    }
    fixture_signal(cast[victim], SIGKILL);
    /* A trainer resumes from an earlier step. */
    shared->next_version -= victim == ENGINES ? 5 : 0;
    enter(victim);
}

static bool is_any_segment_left(void) {
    struct shmid_ds segment;
    int highest = shmctl(0, SHM_INFO, &segment);
    for (int index = 0; index <= highest; index++) {
        for (size_t i = 0; shmctl(index, SHM_STAT, &segment) >= 0 && i < process_count; i++) {
            if (segment.shm_cpid == processes[i]) {
                return true;
            }
        }
    }
    return false;
}

/* A kernel may report a death before it has taken all the process's mappings down. */
static void assert_no_segment_is_left(void) {
    for (int64_t start = clock_now(); is_any_segment_left(); clock_sleep(10 * MILLISECOND)) {
        ck_assert_msg(clock_now() - start < PATIENCE, "shared memory outlives its processes");
    }
}

START_TEST(no_fault_gives_a_hang_a_wrong_commit_or_a_leak) {
    is_by_snapshots = _i >= BY_SNAPSHOTS;
    is_by_nccl = _i % BY_SNAPSHOTS >= BY_NCCL;
    fixture_open(_i % BY_NCCL);
    unsigned seed = (unsigned)suite_number("TEST_SEED", 1) * 100 + (unsigned)_i;
    uint64_t faults = suite_number("TEST_FAULTS", 6);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    processes = calloc(faults + ENGINES + 1, sizeof *processes);
    nccl_spies_reset();
    catalog_add_model(fixture.items);
    for (size_t taken = 0; taken <= ENGINES; taken++) {
        enter(taken);
    }
    await_convergence();
    for (uint64_t fault = 0; fault < faults; fault++) {
        strike(&seed);
        await_convergence();
    }
    shared->is_over = true;
    for (size_t taken = 0; taken <= ENGINES; taken++) {
        fixture_expect(cast[taken], WSYNC_OK, "");
    }
    printf("%s: %" PRIu64 " faults, %" PRIu64 " commits, %" PRIu64
           " failed updates, longest call %.2f s\n",
           cast[0]->seen.transport, faults,
           shared->commits[0] + shared->commits[1] + shared->commits[2], shared->failures,
           clock_seconds(shared->longest_call));
    for (size_t taken = 0; taken <= ENGINES; taken++) {
        fixture_signal(cast[taken], SIGKILL);
    }
    assert_no_segment_is_left();
    free(processes);
}
END_TEST

void add_tests(Suite *suite) {
    const TTest *test = no_fault_gives_a_hang_a_wrong_commit_or_a_leak;
    fixture_add_test(suite, test, 0, GPU_BY_SHM);
    tcase_add_loop_test(fixture_case(suite, "nccl"), test, BY_NCCL + GPU_BY_IPC,
                        BY_NCCL + GPU_DIRECT);
    tcase_add_loop_test(fixture_case(suite, "snapshots"), test, BY_SNAPSHOTS,
                        BY_SNAPSHOTS + GPU_BY_TCP);
}

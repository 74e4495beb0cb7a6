#include "tests/end_to_end/harness/fixture.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/identity.h"
#include "common/base/memory.h"
#include "tests/support/fake_gpu.h"

enum {
    STEP_SECONDS = 100
};

stage fixture;

static void *share(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert(memory != MAP_FAILED);
    return memory;
}

catalog *fixture_catalog(void) {
    static catalog *spare;
    static size_t taken;
    if (!spare) {
        spare = share(MOST_CATALOGS * sizeof *spare);
    }
    ck_assert_uint_lt(taken, MOST_CATALOGS);
    return &spare[taken++];
}

void fixture_open(int index) {
    fixture = (stage){.taken = (path)(index % REAL_GPU),
                      .is_real = index >= REAL_GPU,
                      .items = fixture_catalog(),
                      .cards = "0"};
    snprintf(fixture.endpoint, sizeof fixture.endpoint, "test-%016" PRIx64, identity_random());
}

/* Makes another of the visible cards cuda:0, and leaves all visible. */
static void rotate_cards(int first) {
    const char *given = getenv("CUDA_VISIBLE_DEVICES");
    char names[1024] = "";
    for (int card = 0; !given && card < suite_count_gpus(); card++) {
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s%d", card ? "," : "",
                 card);
    }
    const char *all = given ? given : names;
    const char *rest = all;
    for (int card = 0; card < first; card++) {
        rest = strchr(rest, ',') + 1;
    }
    char rotated[2 * sizeof names];
    snprintf(rotated, sizeof rotated, "%s,%.*s", rest, (int)(rest - all - 1), all);
    setenv("CUDA_VISIBLE_DEVICES", rotated, 1);
}

/* Unless the test names real cards, its processes take them in turn. */
static void choose_gpus(const child_process *self) {
    static bool chosen;
    if (!chosen && !fixture.is_real) {
        fake_gpu_install(fixture.cards);
    } else if (!chosen && strlen(fixture.cards) > 1) {
        char visible[] = {fixture.cards[0], ',', fixture.cards[1], '\0'};
        setenv("CUDA_VISIBLE_DEVICES", visible, 1);
    } else if (!chosen && self->number % LARGER(suite_count_gpus(), 1) != 0) {
        rotate_cards(self->number % suite_count_gpus());
    }
    chosen = true;
    usage_count_gpu_calls();
}

static void start(child_process *self) {
    sem_init(&self->begun, 1, 0);
    sem_init(&self->ended, 1, 0);
    self->alive = true;
    if (fixture.uses_threads) {
        choose_gpus(self);
        ck_assert_int_eq(pthread_create(&self->thread, NULL, child_process_serve, self), 0);
        return;
    }
    pid_t process = fork();
    if (process == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        choose_gpus(self);
        child_process_serve(self);
        exit(EXIT_SUCCESS);
    }
    ck_assert_int_gt(process, 0);
    self->process = process;
}

bool fixture_is_by_tcp(void) {
    return fixture.taken == HOST_BY_TCP || fixture.taken == GPU_BY_TCP;
}

static child_process *cast(const char *name, bool on_gpu, const char *more) {
    const char *transport = fixture.taken == GPU_BY_IPC   ? "cuda-ipc"
                            : fixture.taken == GPU_BY_SHM ? "shm"
                            : fixture_is_by_tcp()         ? "tcp"
                                                          : "auto";
    child_process *self = share(sizeof *self);
    snprintf(self->name, sizeof self->name, "%s", name);
    self->script.device = on_gpu ? WSYNC_CUDA(0) : WSYNC_CPU;
    self->number = fixture.cast_count++;
    self->script.items = fixture.items;
    snprintf(self->script.settings, sizeof self->script.settings,
             "endpoint=%s name=%s transport=%s chunk_size=4096 timeout=60 %s", fixture.endpoint,
             name, transport, more);
    start(self);
    return self;
}

child_process *fixture_cast_trainer(const char *more) {
    return fixture.trainer =
               cast("trainer", fixture.taken > HOST_BY_TCP && fixture.taken != HOST_TO_GPU, more);
}

child_process *fixture_cast_engine(const char *more) {
    static int engines_ever;
    char name[16];
    snprintf(name, sizeof name, "engine-%d", ++engines_ever % 100);
    return fixture.engines[fixture.engine_count++] =
               cast(name, fixture.taken > HOST_BY_TCP && fixture.taken != GPU_TO_HOST, more);
}

child_process *fixture_trainer(const char *more) {
    child_process *self = fixture_cast_trainer(more);
    fixture_do(self, trainer_open);
    return self;
}

child_process *fixture_engine(const char *more) {
    child_process *self = fixture_cast_engine(more);
    fixture_do(self, engine_open);
    return self;
}

void fixture_post(child_process *self, child_process_step *step) {
    self->posted = step;
    sem_post(&self->begun);
}

wsync_status fixture_wait(child_process *self) {
    for (int turn = 0; turn < STEP_SECONDS; turn++) {
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_sec++;
        if (sem_timedwait(&self->ended, &deadline) == 0) {
            return self->seen.error.status;
        }
        int status = 0;
        if (self->process && waitpid(self->process, &status, WNOHANG) != 0) {
            ck_abort_msg("%s died, with status %#x", self->name, status);
        }
    }
    ck_abort_msg("%s hangs", self->name);
    return WSYNC_ERR_TIMEOUT;
}

/* An engine that waits in vain cannot tell that the publish failed. */
static const char *trainers_last_error(void) {
    return fixture.trainer ? fixture.trainer->seen.error.message : "";
}

void fixture_expect(child_process *self, wsync_status status, const char *text) {
    wsync_status got = fixture_wait(self);
    ck_assert_msg(got == status, "%s (in %d, out %d) gave %s: %s (the trainer: %s)", self->name,
                  self->script.in, self->script.out, wsync_status_name(got),
                  self->seen.error.message, trainers_last_error());
    assert_contains(self->seen.error.message, text);
}

void fixture_do(child_process *self, child_process_step *step) {
    fixture_post(self, step);
    fixture_expect(self, WSYNC_OK, "");
}

void fixture_signal(child_process *self, int number) {
    ck_assert_int_eq(kill(self->process, number), 0);
    if (number != SIGCONT) {
        waitpid(self->process, NULL, WUNTRACED);
    }
    if (number == SIGKILL) {
        self->alive = false;
        size_t kept = 0;
        for (size_t i = 0; i < fixture.engine_count; i++) {
            fixture.engines[kept] = fixture.engines[i];
            kept += fixture.engines[i] != self;
        }
        fixture.engine_count = kept;
    }
}

void fixture_set_version(int64_t version) {
    if (fixture.trainer) {
        fixture.trainer->script.version = version;
    }
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture.engines[i]->script.version = version;
    }
}

void fixture_start_update(int64_t version) {
    fixture_set_version(version);
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture_post(fixture.engines[i], engine_receive);
    }
    fixture_post(fixture.trainer, trainer_publish);
}

void fixture_expect_ready(child_process *engine, int64_t version) {
    fixture_expect(engine, WSYNC_OK, "");
    ck_assert_int_eq(engine->seen.state, WSYNC_READY);
    ck_assert_int_eq(engine->seen.held, version);
}

void fixture_sync(int64_t version) {
    fixture_start_update(version);
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture_expect_ready(fixture.engines[i], version);
    }
    fixture_expect(fixture.trainer, WSYNC_OK, "");
    ck_assert_int_eq(fixture.trainer->seen.report.version, version);
    ck_assert_uint_eq(fixture.trainer->seen.report.committed + fixture.trainer->seen.report.staged,
                      fixture.engine_count);
}

void fixture_sync_thrice(void) {
    static int64_t first;
    first += 2;
    fixture_sync(first);
    fixture_sync(first + 1);
    fixture_sync(first);
    bool is_direct = fixture.taken == GPU_DIRECT && fixture.trainer->script.in == IN_REGISTER;
    bool is_ipc = fixture.taken == GPU_DIRECT || fixture.taken == GPU_BY_IPC;
    const char *expected = is_direct             ? "cuda-direct"
                           : is_ipc              ? "cuda-ipc"
                           : fixture_is_by_tcp() ? "tcp"
                                                 : "shm";
    for (size_t i = 0; i < fixture.engine_count; i++) {
        const consumer_entry *entry = fixture_entry(fixture.engines[i]);
        ck_assert_msg(strcmp(entry->transport, expected) == 0, "took %s; passed over %s",
                      entry->transport, entry->passed_over);
        ck_assert_str_eq(fixture.engines[i]->seen.transport, expected);
    }
}

void fixture_remake(void) {
    fixture_do(fixture.trainer, trainer_unregister);
    fixture_do(fixture.trainer, trainer_remake_tensors);
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture_do(fixture.engines[i], engine_remake_tensors);
    }
}

const consumer_entry *fixture_entry(const child_process *engine) {
    const child_process_seen *seen = &fixture.trainer->seen;
    for (size_t i = 0; i < seen->report.consumer_count; i++) {
        if (strcmp(seen->entries[i].name, engine->name) == 0) {
            return &seen->entries[i];
        }
    }
    ck_abort_msg("the report does not name %s", engine->name);
    return &seen->entries[0];
}

/* A sanitizer's findings show in the exit status. */
void fixture_dismiss(child_process *self) {
    if (!self || !self->alive) {
        return;
    }
    fixture_do(self, child_process_close);
    fixture_post(self, NULL);
    int status = 0;
    if (self->process) {
        waitpid(self->process, &status, 0);
    } else {
        pthread_join(self->thread, NULL);
    }
    ck_assert_msg(status == 0, "%s ended with status %#x", self->name, status);
}

static void close_fixture(void) {
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture_dismiss(fixture.engines[i]);
    }
    fixture_dismiss(fixture.trainer);
}

TCase *fixture_case(Suite *suite, const char *name) {
    TCase *tests = suite_case(suite, name);
    tcase_add_checked_fixture(tests, NULL, close_fixture);
    return tests;
}

TCase *fixture_gpu_case(Suite *suite, const char *name, int gpus) {
    TCase *tests = suite_gpu_case(suite, name, gpus);
    tcase_add_checked_fixture(tests, NULL, close_fixture);
    return tests;
}

void fixture_add_test(Suite *suite, const TTest *test, path first, path end) {
    static TCase *anywhere;
    static TCase *on_gpu;
    if (!anywhere) {
        anywhere = fixture_case(suite, "cpu");
        on_gpu = fixture_gpu_case(suite, "gpu", 1);
    }
    tcase_add_loop_test(anywhere, test, first, end);
    tcase_add_loop_test(on_gpu, test, REAL_GPU + LARGER(first, GPU_BY_TCP), REAL_GPU + end);
}

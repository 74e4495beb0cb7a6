#include "tests/transfer/stage.h"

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

stage scene;

static void *share(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert(memory != MAP_FAILED);
    return memory;
}

catalog *stage_catalog(void) {
    static catalog *spare;
    static size_t taken;
    if (!spare) {
        spare = share(MOST_CATALOGS * sizeof *spare);
    }
    ck_assert_uint_lt(taken, MOST_CATALOGS);
    return &spare[taken++];
}

void stage_open(int index) {
    scene = (stage){.taken = (path)(index % REAL_GPU),
                    .is_real = index >= REAL_GPU,
                    .items = stage_catalog(),
                    .cards = "0"};
    snprintf(scene.endpoint, sizeof scene.endpoint, "test-%016" PRIx64, identity_random());
}

static void choose_gpus(void) {
    static bool chosen;
    if (!chosen && !scene.is_real) {
        fake_gpu_install(scene.cards);
    } else if (!chosen && strlen(scene.cards) > 1) {
        char visible[] = {scene.cards[0], ',', scene.cards[1], '\0'};
        setenv("CUDA_VISIBLE_DEVICES", visible, 1);
    }
    chosen = true;
    usage_count_gpu_calls();
}

static void start(actor *self) {
    sem_init(&self->begun, 1, 0);
    sem_init(&self->ended, 1, 0);
    self->alive = true;
    if (scene.uses_threads) {
        choose_gpus();
        ck_assert_int_eq(pthread_create(&self->thread, NULL, actor_serve, self), 0);
        return;
    }
    pid_t process = fork();
    if (process == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        choose_gpus();
        actor_serve(self);
        exit(EXIT_SUCCESS);
    }
    ck_assert_int_gt(process, 0);
    self->process = process;
}

bool stage_is_by_tcp(void) {
    return scene.taken == HOST_BY_TCP || scene.taken == GPU_BY_TCP;
}

static actor *cast(const char *name, bool on_gpu, const char *more) {
    const char *transport = scene.taken == GPU_BY_IPC   ? "cuda-ipc"
                            : scene.taken == GPU_BY_SHM ? "shm"
                            : stage_is_by_tcp()         ? "tcp"
                                                        : "auto";
    actor *self = share(sizeof *self);
    snprintf(self->name, sizeof self->name, "%s", name);
    self->script.device = on_gpu ? WSYNC_CUDA(0) : WSYNC_CPU;
    self->script.items = scene.items;
    snprintf(self->script.settings, sizeof self->script.settings,
             "endpoint=%s name=%s transport=%s chunk_size=4096 timeout=60 %s", scene.endpoint, name,
             transport, more);
    start(self);
    return self;
}

actor *stage_cast_trainer(const char *more) {
    return scene.trainer =
               cast("trainer", scene.taken > HOST_BY_TCP && scene.taken != HOST_TO_GPU, more);
}

actor *stage_cast_engine(const char *more) {
    static int engines_ever;
    char name[16];
    snprintf(name, sizeof name, "engine-%d", ++engines_ever % 100);
    return scene.engines[scene.engine_count++] =
               cast(name, scene.taken > HOST_BY_TCP && scene.taken != GPU_TO_HOST, more);
}

actor *stage_trainer(const char *more) {
    actor *self = stage_cast_trainer(more);
    stage_do(self, trainer_open);
    return self;
}

actor *stage_engine(const char *more) {
    actor *self = stage_cast_engine(more);
    stage_do(self, engine_open);
    return self;
}

void stage_post(actor *self, actor_step *step) {
    self->posted = step;
    sem_post(&self->begun);
}

wsync_status stage_wait(actor *self) {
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
    return scene.trainer ? scene.trainer->seen.error.message : "";
}

void stage_expect(actor *self, wsync_status status, const char *text) {
    wsync_status got = stage_wait(self);
    ck_assert_msg(got == status, "%s (in %d, out %d) gave %s: %s (the trainer: %s)", self->name,
                  self->script.in, self->script.out, wsync_status_name(got),
                  self->seen.error.message, trainers_last_error());
    assert_contains(self->seen.error.message, text);
}

void stage_do(actor *self, actor_step *step) {
    stage_post(self, step);
    stage_expect(self, WSYNC_OK, "");
}

void stage_signal(actor *self, int number) {
    ck_assert_int_eq(kill(self->process, number), 0);
    if (number != SIGCONT) {
        waitpid(self->process, NULL, WUNTRACED);
    }
    if (number == SIGKILL) {
        self->alive = false;
        size_t kept = 0;
        for (size_t i = 0; i < scene.engine_count; i++) {
            scene.engines[kept] = scene.engines[i];
            kept += scene.engines[i] != self;
        }
        scene.engine_count = kept;
    }
}

void stage_set_version(int64_t version) {
    if (scene.trainer) {
        scene.trainer->script.version = version;
    }
    for (size_t i = 0; i < scene.engine_count; i++) {
        scene.engines[i]->script.version = version;
    }
}

void stage_start_update(int64_t version) {
    stage_set_version(version);
    for (size_t i = 0; i < scene.engine_count; i++) {
        stage_post(scene.engines[i], engine_receive);
    }
    stage_post(scene.trainer, trainer_publish);
}

void stage_expect_ready(actor *engine, int64_t version) {
    stage_expect(engine, WSYNC_OK, "");
    ck_assert_int_eq(engine->seen.state, WSYNC_READY);
    ck_assert_int_eq(engine->seen.held, version);
}

void stage_sync(int64_t version) {
    stage_start_update(version);
    for (size_t i = 0; i < scene.engine_count; i++) {
        stage_expect_ready(scene.engines[i], version);
    }
    stage_expect(scene.trainer, WSYNC_OK, "");
    ck_assert_int_eq(scene.trainer->seen.report.version, version);
    ck_assert_uint_eq(scene.trainer->seen.report.committed + scene.trainer->seen.report.staged,
                      scene.engine_count);
}

void stage_sync_thrice(void) {
    static int64_t first;
    first += 2;
    stage_sync(first);
    stage_sync(first + 1);
    stage_sync(first);
    bool is_direct = scene.taken == GPU_DIRECT && scene.trainer->script.in == IN_REGISTER;
    bool is_ipc = scene.taken == GPU_DIRECT || scene.taken == GPU_BY_IPC;
    const char *expected = is_direct           ? "cuda-direct"
                           : is_ipc            ? "cuda-ipc"
                           : stage_is_by_tcp() ? "tcp"
                                               : "shm";
    for (size_t i = 0; i < scene.engine_count; i++) {
        const consumer_entry *entry = stage_entry(scene.engines[i]);
        ck_assert_msg(strcmp(entry->transport, expected) == 0, "took %s; passed over %s",
                      entry->transport, entry->passed_over);
        ck_assert_str_eq(scene.engines[i]->seen.transport, expected);
    }
}

void stage_remake(void) {
    stage_do(scene.trainer, trainer_unregister);
    stage_do(scene.trainer, trainer_remake_tensors);
    for (size_t i = 0; i < scene.engine_count; i++) {
        stage_do(scene.engines[i], engine_remake_tensors);
    }
}

const consumer_entry *stage_entry(const actor *engine) {
    const actor_seen *seen = &scene.trainer->seen;
    for (size_t i = 0; i < seen->report.consumer_count; i++) {
        if (strcmp(seen->entries[i].name, engine->name) == 0) {
            return &seen->entries[i];
        }
    }
    ck_abort_msg("the report does not name %s", engine->name);
    return &seen->entries[0];
}

/* A sanitizer's findings show in the exit status. */
void stage_dismiss(actor *self) {
    if (!self || !self->alive) {
        return;
    }
    stage_do(self, actor_close);
    stage_post(self, NULL);
    int status = 0;
    if (self->process) {
        waitpid(self->process, &status, 0);
    } else {
        pthread_join(self->thread, NULL);
    }
    ck_assert_msg(status == 0, "%s ended with status %#x", self->name, status);
}

static void close_stage(void) {
    for (size_t i = 0; i < scene.engine_count; i++) {
        stage_dismiss(scene.engines[i]);
    }
    stage_dismiss(scene.trainer);
}

TCase *stage_case(Suite *suite, const char *name) {
    TCase *tests = suite_case(suite, name);
    tcase_add_checked_fixture(tests, NULL, close_stage);
    return tests;
}

TCase *stage_gpu_case(Suite *suite, const char *name, int gpus) {
    TCase *tests = suite_gpu_case(suite, name, gpus);
    tcase_add_checked_fixture(tests, NULL, close_stage);
    return tests;
}

void stage_add_test(Suite *suite, const TTest *test, path first, path end) {
    static TCase *anywhere;
    static TCase *on_gpu;
    if (!anywhere) {
        anywhere = stage_case(suite, "cpu");
        on_gpu = stage_gpu_case(suite, "gpu", 1);
    }
    tcase_add_loop_test(anywhere, test, first, end);
    tcase_add_loop_test(on_gpu, test, REAL_GPU + LARGER(first, GPU_BY_TCP), REAL_GPU + end);
}

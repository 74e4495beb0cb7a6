/* One trainer and some engines on a private endpoint, as a test directs them. A call that does not
 * go as it says ends the test. */
#ifndef TESTS_END_TO_END_HARNESS_FIXTURE_H
#define TESTS_END_TO_END_HARNESS_FIXTURE_H

#include "tests/end_to_end/harness/child_process.h"
#include "tests/support/suite.h"

/* Where the two sides' tensors are, and what carries them. A test's loop index is one of these,
 * with fake GPUs, or one of these plus REAL_GPU. */
typedef enum path {
    HOST_TO_HOST,
    HOST_BY_TCP,
    GPU_BY_TCP,
    GPU_BY_IPC,
    GPU_DIRECT, /* cuda-ipc, unless the tensors are registered */
    GPU_BY_SHM,
    GPU_TO_HOST,
    HOST_TO_GPU,
    REAL_GPU
} path;

enum {
    MOST_ENGINES = 5,
    MOST_CATALOGS = 24
};

typedef struct stage {
    path taken;
    bool is_real;
    char endpoint[256];
    catalog *items;    /* the trainer's, and the engines' too unless a script says otherwise */
    const char *cards; /* that new child processes see, as fake_gpu_install takes them */
    bool uses_threads; /* new child processes are threads of the test */
    child_process *trainer;
    child_process *engines[MOST_ENGINES];
    size_t engine_count;
    int cast_count;
} stage;

/* Valid from fixture_open to the end of the test. */
extern stage fixture;

/* Cases whose tests close the fixture when they end. */
TCase *fixture_case(Suite *suite, const char *name);
TCase *fixture_gpu_case(Suite *suite, const char *name, int gpus);

/* Adds a test for the paths in [first, end), with fake GPUs and with a real one. */
void fixture_add_test(Suite *suite, const TTest *test, path first, path end);

void fixture_open(int index);
bool fixture_is_by_tcp(void);
/* An empty catalog that child processes can read. */
catalog *fixture_catalog(void);

/* Start a child process, and give it the path's device and settings, followed by `more`. */
child_process *fixture_cast_trainer(const char *more);
child_process *fixture_cast_engine(const char *more);
/* The same, and then make its tensors and open its handle. */
child_process *fixture_trainer(const char *more);
child_process *fixture_engine(const char *more);

void fixture_post(child_process *self, child_process_step *step);
wsync_status fixture_wait(child_process *self);
void fixture_expect(child_process *self, wsync_status status, const char *text);
/* Posts the step and expects success. */
void fixture_do(child_process *self, child_process_step *step);

/* SIGKILL takes an engine out of the fixture; SIGSTOP returns once the process has stopped. */
void fixture_signal(child_process *self, int number);

/* Closes and ends a child process that the fixture no longer lists. */
void fixture_dismiss(child_process *self);

/* Tells everyone the version of their next step. */
void fixture_set_version(int64_t version);
/* Posts engine_receive to every engine, and trainer_publish. */
void fixture_start_update(int64_t version);
/* Waits for its step, after which it must hold exactly this version. */
void fixture_expect_ready(child_process *engine, int64_t version);
/* An update that every engine must commit. */
void fixture_sync(int64_t version);
/* A, B and A again, over the path's transport. */
void fixture_sync_thrice(void);
/* After the catalog has changed: gives everyone new, poisoned tensors. */
void fixture_remake(void);

/* The engine's row of the trainer's last report. */
const consumer_entry *fixture_entry(const child_process *engine);

#endif

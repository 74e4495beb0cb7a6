/* A trainer or an engine in a process or thread of its own, which runs the steps that a test posts.
 *
 * A child process lives in memory that it shares with the test. Between steps the test writes its
 * `script`, and reads its `seen`. Steps return their failures: all judging is the test's. */
#ifndef TESTS_END_TO_END_HARNESS_CHILD_PROCESS_H
#define TESTS_END_TO_END_HARNESS_CHILD_PROCESS_H

#include <pthread.h>
#include <semaphore.h>

#include "common/base/clock.h"
#include "tests/end_to_end/harness/loader.h"
#include "tests/end_to_end/harness/oracle.h"
#include "tests/end_to_end/harness/usage.h"

typedef enum way_in {
    IN_REGISTER,
    IN_VIEWS,
    IN_ADD, /* each tensor is copied to one scratch address, and added from there */
    WAYS_IN
} way_in;

typedef enum way_out {
    OUT_APPLY,
    OUT_LOAD_OWNED,
    OUT_LOAD_BORROWED,
    OUT_NEXT_BATCH,
    OUT_BEGIN_APPLY_COMMIT,
    WAYS_OUT
} way_out;

typedef struct child_process child_process;
typedef wsync_status child_process_step(child_process *self, wsync_error *error);

typedef struct child_process_script {
    char settings[512];  /* such as "slots=2 chunk_size=100" */
    char variables[512]; /* for a step that sets them, in the same form */
    wsync_device device;
    catalog *items;
    int64_t version;
    int64_t delay; /* of its stream, before each write or read; the host sleeps */
    child_process_step *when_observed; /* run by the observer; a failure cancels the call */
    way_in in;
    bool lists_ahead; /* what it adds */
    bool partial;
    way_out out;
    uint32_t bind_flags;
    const char *patterns[2];
    bool poisons_first;   /* queues a delay and poison for the destinations, then applies at once */
    size_t failing_batch; /* counted from 1; 0 for none */
} child_process_script;

typedef struct consumer_entry {
    char name[64];
    wsync_outcome outcome;
    wsync_status status;
    char reason[1024];
    uint64_t bytes;
    char transport[32];
    char passed_over[1024];
    char why_full[256];
} consumer_entry;

enum {
    MOST_ENTRIES = 8
};

typedef struct child_process_seen {
    wsync_error error; /* its status is the last step's */
    char endpoint[256];
    bool has_report;
    wsync_report report; /* its `consumers` are in `entries` */
    consumer_entry entries[MOST_ENTRIES];
    wsync_state state;
    int64_t held; /* the version, if ready */
    char transport[32];
    size_t batches;
    size_t warnings;     /* that a test's own log sink has counted */
    char differing[256]; /* the names that verify gave, each followed by a space */
    _Atomic size_t observations;
    wsync_progress progress;
    usage used;
} child_process_seen;

/* Meaningful only in the child process's own process. */
typedef struct child_process_own {
    wsync_producer *producer;
    wsync_consumer *consumer;
    wsync_update *update;
    wsync_stream stream;
    oracle tensors;
    loader loaded;
    char *scratch;
    size_t added;
} child_process_own;

struct child_process {
    char name[16];
    int number; /* of child processes that the test had cast before it */
    child_process_script script;
    child_process_seen seen;
    child_process_own own;
    child_process_step *posted;
    sem_t begun;
    sem_t ended;
    pid_t process; /* 0 for a thread */
    pthread_t thread;
    bool alive;
};

/* Runs posted steps until NULL is posted. */
void *child_process_serve(void *self);

/* The script's settings, the child process's device and its observer. The caller destroys them. */
wsync_status child_process_settings(child_process *self, wsync_role role, wsync_settings **made,
                                    wsync_error *error);
/* Makes a stream, and the script's items in place of any earlier ones. */
wsync_status child_process_make_tensors(child_process *self, bool is_source, wsync_error *error);
/* Holds up the child process's stream for the script's delay. */
wsync_status child_process_delay(child_process *self, wsync_error *error);

/* Steps for either role. */
child_process_step child_process_close_handle; /* keeps the tensors */
child_process_step child_process_close;
child_process_step child_process_cancel;
child_process_step child_process_release;
child_process_step child_process_finish_stream;
child_process_step child_process_measure; /* fills `seen.used` */

child_process_step trainer_open;
child_process_step trainer_open_handle;
child_process_step trainer_remake_tensors;
child_process_step trainer_register;
child_process_step trainer_unregister;
/* Queues a delay and the write of the version, publishes at once, and then poisons the tensors. */
child_process_step trainer_publish;
/* The parts of that for IN_ADD. */
child_process_step trainer_begin;
child_process_step trainer_add_next;
child_process_step trainer_finish;
/* Fills `seen` from the report. */
void trainer_note_report(child_process *self, const wsync_report *report);

child_process_step engine_open;
child_process_step engine_open_handle;
child_process_step engine_remake_tensors;
child_process_step engine_connect; /* gives its hello time to arrive */
child_process_step engine_poll;    /* fails unless the script's version is offered */
/* For one that sat out an update, whose end may still be on its way when the publish returns. */
child_process_step engine_await_withdrawal;
/* Reads the polled update by the script's way out, and compares every byte as soon as it
 * returns. */
child_process_step engine_read;
child_process_step engine_receive; /* both of those */
/* Polls, takes one batch, and leaves the update open; engine_read_rest goes on from there. */
child_process_step engine_read_first_batch;
child_process_step engine_read_rest;
child_process_step engine_bind;
child_process_step engine_check; /* that the destinations hold the script's version */
child_process_step engine_verify;

#endif

/* A trainer or an engine in a process or thread of its own, which runs the steps that a test posts.
 *
 * An actor lives in memory that it shares with the test. Between steps the test writes its
 * `script`, and reads its `seen`. Steps return their failures: all judging is the test's. */
#ifndef TESTS_TRANSFER_ACTOR_H
#define TESTS_TRANSFER_ACTOR_H

#include <pthread.h>
#include <semaphore.h>

#include "common/base/clock.h"
#include "tests/transfer/loader.h"
#include "tests/transfer/oracle.h"
#include "tests/transfer/usage.h"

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

typedef struct actor actor;
typedef wsync_status actor_step(actor *self, wsync_error *error);

typedef struct actor_script {
    char settings[512]; /* such as "slots=2 chunk_size=100" */
    wsync_device device;
    catalog *items;
    int64_t version;
    int64_t delay;             /* of its stream, before each write or read; the host sleeps */
    actor_step *when_observed; /* run by the observer; a failure cancels the call */
    way_in in;
    bool partial;
    way_out out;
    uint32_t bind_flags;
    const char *patterns[2];
    bool poisons_first;   /* queues a delay and poison for the destinations, then applies at once */
    size_t failing_batch; /* counted from 1; 0 for none */
} actor_script;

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

typedef struct actor_seen {
    wsync_error error; /* its status is the last step's */
    char endpoint[256];
    bool has_report;
    wsync_report report; /* its `consumers` are in `entries` */
    consumer_entry entries[MOST_ENTRIES];
    wsync_state state;
    int64_t held; /* the version, if ready */
    char transport[32];
    size_t batches;
    char differing[256]; /* the names that verify gave, each followed by a space */
    _Atomic size_t observations;
    wsync_progress progress;
    usage used;
} actor_seen;

/* Meaningful only in the actor's own process. */
typedef struct actor_own {
    wsync_producer *producer;
    wsync_consumer *consumer;
    wsync_update *update;
    wsync_stream stream;
    oracle tensors;
    loader loaded;
    char *scratch;
    size_t added;
} actor_own;

struct actor {
    char name[16];
    actor_script script;
    actor_seen seen;
    actor_own own;
    actor_step *posted;
    sem_t begun;
    sem_t ended;
    pid_t process; /* 0 for a thread */
    pthread_t thread;
    bool alive;
};

/* Runs posted steps until NULL is posted. */
void *actor_serve(void *self);

/* The script's settings, the actor's device and its observer. The caller destroys them. */
wsync_status actor_settings(actor *self, wsync_role role, wsync_settings **made,
                            wsync_error *error);
/* Makes a stream, and the script's items in place of any earlier ones. */
wsync_status actor_make_tensors(actor *self, bool is_source, wsync_error *error);
/* Holds up the actor's stream for the script's delay. */
wsync_status actor_delay(actor *self, wsync_error *error);

/* Steps for either role. */
actor_step actor_close_handle; /* keeps the tensors */
actor_step actor_close;
actor_step actor_cancel;
actor_step actor_release;
actor_step actor_finish_stream;
actor_step actor_measure; /* fills `seen.used` */

actor_step trainer_open;
actor_step trainer_open_handle;
actor_step trainer_remake_tensors;
actor_step trainer_register;
actor_step trainer_unregister;
/* Queues a delay and the write of the version, publishes at once, and then poisons the tensors. */
actor_step trainer_publish;
/* The parts of that for IN_ADD. */
actor_step trainer_begin;
actor_step trainer_add_next;
actor_step trainer_finish;
/* Fills `seen` from the report. */
void trainer_note_report(actor *self, const wsync_report *report);

actor_step engine_open;
actor_step engine_open_handle;
actor_step engine_remake_tensors;
actor_step engine_connect; /* gives its hello time to arrive */
actor_step engine_poll;    /* fails unless the script's version is offered */
/* For one that sat out an update, whose end may still be on its way when the publish returns. */
actor_step engine_await_withdrawal;
/* Reads the polled update by the script's way out, and compares every byte as soon as it returns.
 */
actor_step engine_read;
actor_step engine_receive; /* both of those */
/* Polls, takes one batch, and leaves the update open; engine_read_rest goes on from there. */
actor_step engine_read_first_batch;
actor_step engine_read_rest;
actor_step engine_bind;
actor_step engine_check; /* that the destinations hold the script's version */
actor_step engine_verify;

#endif

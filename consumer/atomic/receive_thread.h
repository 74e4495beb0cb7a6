/* The thread that takes each of the producer's offers into the spare copy, and hands the spare back
 * and forth with the engine. These calls are for the engine's thread. */
#ifndef CONSUMER_ATOMIC_RECEIVE_THREAD_H
#define CONSUMER_ATOMIC_RECEIVE_THREAD_H

#include "consumer/atomic/spare_owner.h"
#include "consumer/atomic/spare_writer.h"

/* Starts zeroed. */
typedef struct receive_thread {
    spare_writer writer; /* the engine may use its spare while `owner` says so */
    event_loop *engine;  /* only to wake its caller */
    pthread_t thread;
    bool is_running;

    /* The rest is under the lock. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    spare_owner owner;
    engine_target next_target;
    bool has_next_target;
    wsync_device next_gpu;
    int64_t starts_at; /* the engine gets until then to say what it wants */
    bool must_free_memory;
    bool must_stop;
    wsync_error failure; /* for the next poll; its status is WSYNC_OK if there is none */
    wsync_progress progress;
} receive_thread;

/* Destroy it on failure too. */
WSYNC_MUST_USE wsync_status receive_thread_start(receive_thread *self, const wsync_settings *chosen,
                                                 resources *engine, wsync_error *error);
void receive_thread_destroy(receive_thread *self);

/* Later updates are staged for this target, unless it is NULL, and for this GPU. */
WSYNC_MUST_USE wsync_status receive_thread_set_target(receive_thread *self, const target *wanted,
                                                      wsync_device gpu, wsync_error *error);
/* The engine has said what it wants, so the thread need not wait for that. */
void receive_thread_allow_start(receive_thread *self);
/* Frees the spare too, unless it is being filled or has a version for the engine. */
void receive_thread_free_memory(receive_thread *self);

/* The engine's vote in a poll, and how far a fill has come. It reserves what is staged, unless
 * there is a *failure, which may be one that it takes over from the thread. */
replica_vote receive_thread_vote(receive_thread *self, wsync_error *failure,
                                 wsync_progress *progress);
/* After each vote. The engine keeps the spare only if the verdict is an offer. */
void receive_thread_note_verdict(receive_thread *self, const poll_verdict *verdict);
/* The engine has finished with the spare. */
void receive_thread_give_back(receive_thread *self);

/* See consumer_machine_show_engine. The producer learns it with the next ping, which after the end
 * of an update goes at once. */
void receive_thread_show_engine(receive_thread *self, wsync_state state, int64_t version,
                                bool has_ended);
bool receive_thread_has_joined(receive_thread *self);

#endif

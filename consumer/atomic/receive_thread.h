/* The worker: a thread that takes each offer into the spare, through an ordinary consumer whose
 * destinations the spare is. */
#ifndef CONSUMER_ATOMIC_RECEIVE_THREAD_H
#define CONSUMER_ATOMIC_RECEIVE_THREAD_H

#include "consumer/atomic/spare.h"
#include "consumer/atomic/spare_owner.h"
#include "consumer/consumer.h"

/* The worker's own copy of what the engine has bound and selected. Starts zeroed. */
typedef struct target_spec {
    view_list destinations; /* never dereferenced; none for whole tensors */
    uint32_t flags;
    name_filter selection;
} target_spec;

/* Starts zeroed. */
typedef struct receive_thread {
    wsync_consumer *inner;
    event_loop *engine; /* only to wake its caller */
    pthread_t thread;
    bool is_running;
    spare spare; /* see `spare_owner` */

    /* Only for the worker. */
    target_spec wanted;
    wsync_device gpu; /* the engine's */
    wsync_stream stream;
    bool is_laid_out; /* for `wanted` and `gpu`, and for this one of the inner consumer's lists: */
    uint64_t listing;

    /* The rest is under the lock. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    spare_owner spare_owner;
    target_spec next_target_spec;
    bool has_next_target_spec;
    wsync_device next_gpu;
    int64_t starts_at; /* the engine gets until then to say what it wants */
    bool must_release;
    bool must_stop;
    wsync_error failure; /* for the next poll; its status is WSYNC_OK if there is none */
    wsync_progress progress;
} receive_thread;

/* Destroy it on failure too. */
WSYNC_MUST_USE wsync_status receive_thread_start(receive_thread *self, const wsync_settings *chosen,
                                                 resources *engine, wsync_error *error);
void receive_thread_destroy(receive_thread *self);

/* For the engine's thread, without the lock. Later updates are staged for these. */
WSYNC_MUST_USE wsync_status receive_thread_set_target(receive_thread *self, const binding *bound,
                                                      const name_filter *selection,
                                                      wsync_error *error);
/* Frees the spare, unless it is being filled or has a version for the engine. */
void receive_thread_release(receive_thread *self);

/* With the lock held, after the engine has changed anything under it. */
void receive_thread_wake(receive_thread *self);

/* ---- receive_thread_fill.c: on the worker, in its turn ---- */

/* Reads the inner consumer's update into the spare, and leaves the commit to the caller. Ends the
 * update if it fails. */
WSYNC_MUST_USE wsync_status receive_thread_fill(receive_thread *self, wsync_update *update,
                                                wsync_error *error);
/* The spare no longer holds what the inner consumer believes. */
void receive_thread_mark_dirty(receive_thread *self);
/* New memory often has the old addresses, and must not pass for the base of a delta. */
void receive_thread_note_new_memory(receive_thread *self);

#endif

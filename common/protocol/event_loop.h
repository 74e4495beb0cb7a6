/* Feeds a state machine with messages and the time, from a channel.
 *
 * A progress thread does so while the caller is away, so that a long training step is not taken for
 * a death. A caller that waits does so itself, which saves a hand-over between threads on every
 * message. One lock guards the channel and the machine. */
#ifndef COMMON_PROTOCOL_EVENT_LOOP_H
#define COMMON_PROTOCOL_EVENT_LOOP_H

#include <pthread.h>

#include "common/base/waiter.h"
#include "common/control/codec.h"
#include "common/protocol/keep_awake.h"

/* All are called with the lock held. */
typedef struct event_loop_hooks {
    void (*receive)(void *context, channel_peer from, const message *received, int64_t now);
    /* Gives the time at which it must next be called. */
    int64_t (*tick)(void *context, int64_t now);
    /* Optional, and only on the progress thread. It may unlock while it does slow work. */
    void (*unmap_stale)(void *context);
    void *context;
    /* For a protocol with messages of its own: called in place of `receive`. */
    void (*receive_bytes)(void *context, channel_peer from, span bytes);
} event_loop_hooks;

typedef struct event_loop {
    channel *channel;
    waiter waiter;
    event_loop_hooks hooks;
    pthread_mutex_t lock;
    pthread_t thread;
    int thread_wakeup_fd; /* eventfds */
    int caller_wakeup_fd;
    bool is_alone;
    bool running;
    bool stopping;
    bool has_sent; /* since the channel was last drained */
    bool caller_is_asleep;
    bool thread_is_parked; /* until its next tick, or until the caller leaves */
    uint64_t received;     /* messages so far */
    int64_t next_tick;
    int64_t caller_seen_at;
    int64_t spin_time;     /* see event_loop_set_eager */
    int64_t message_at;    /* the last message either way, pings and keep_awake messages aside */
    int64_t offer_soon_at; /* when a peer last said that an offer follows */
    keep_awake keep_awake;
    blob encoded;
    blob body;
} event_loop;

/* Takes over the channel, even if it fails. The hooks may be called before it returns. */
WSYNC_MUST_USE wsync_status event_loop_start(event_loop *self, channel *opened,
                                             const settings *values, event_loop_hooks hooks,
                                             wsync_error *error);
/* For an owner with no channel, which uses only the lock, the waiter, event_loop_sleep and
 * event_loop_wake_from_any_thread. */
WSYNC_MUST_USE wsync_status event_loop_start_alone(event_loop *self, const settings *values,
                                                   wsync_error *error);
/* Without the lock: sleeps for `longest`, or until another thread wakes it. Fails if the wait is
 * cancelled. */
WSYNC_MUST_USE wsync_status event_loop_sleep(event_loop *self, int64_t longest, wsync_error *error);

/* Ends the thread; the lock and the outbox still work. */
void event_loop_stop(event_loop *self);
void event_loop_destroy(event_loop *self);

/* For use with the lock held. */
outbox event_loop_outbox(event_loop *self);
/* Encodes the body of a transport's message, valid until the next call. False if memory runs out.
 */
bool event_loop_encode_body(event_loop *self, const codec_schema *schema, const void *record,
                            span *body);
channel_result event_loop_send_bytes(event_loop *self, channel_peer to, span bytes);
channel_result event_loop_send_bulk(event_loop *self, channel_peer to, const message *sent,
                                    channel_bulk load);

void event_loop_lock(event_loop *self);
/* If anything was sent under the lock, it first delivers what has arrived, and so may run the state
 * machine. */
void event_loop_unlock(event_loop *self);

/* With the lock held: delivers what has arrived. */
void event_loop_deliver(event_loop *self);

/* With the lock held: lets go of it until a message arrives, or for `longest` at most; 0 only
 * yields the processor. Fails if the wait is cancelled. Call it in a loop with a deadline. */
WSYNC_MUST_USE wsync_status event_loop_wait(event_loop *self, int64_t longest, wsync_error *error);

/* With the lock held: the same for a caller that has more to do, and so does not wait. */
WSYNC_MUST_USE wsync_status event_loop_poll(event_loop *self, wsync_error *error);

/* Makes waits only yield the processor until the channel has been quiet for a while, or with
 * `eager` false no longer. Waking an idle core takes as long as a GPU needs to copy 150 MB. */
void event_loop_set_eager(event_loop *self, bool eager, bool has_gpu);

/* Without the lock, and without waiting for it: tells recent peers that an offer follows, so
 * that they are awake for it. */
void event_loop_offer_soon(event_loop *self);

/* How long to wait when a GPU has been at work since `since`: a GPU sends no message. */
int64_t event_loop_gpu_wait(int64_t since);

/* With the lock held: ends the caller's wait, as a message would. */
void event_loop_wake(event_loop *self);

/* The same from any thread, without the lock; it ends the next wait or sleep if there is none
 * now. */
void event_loop_wake_from_any_thread(event_loop *self);

/* Any thread, or a signal handler. */
void event_loop_cancel(event_loop *self);

#endif

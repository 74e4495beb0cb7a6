#include "common/protocol/event_loop.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/thread.h"

/* The thread leaves the channel alone for this long after the caller last attended to it. */
#define CALLER_PRESENCE (5 * MILLISECOND)
/* While the caller sleeps on the channel, the thread is needed only if an observer holds it up. */
#define LONGEST_PARKED_SLEEP (250 * MILLISECOND)
/* A flood of messages must not keep the timers, or the lock's other users, waiting. */
#define MESSAGES_PER_TURN 1024

/* Long enough to cover a peer's work between two messages: a whole update on a GPU, or one chunk on
 * the host. */
#define GPU_SPIN_TIME (50 * MILLISECOND)
#define HOST_SPIN_TIME MILLISECOND

/* Long enough for the producer to check the tensors of the largest models. */
#define OFFER_SOON_WINDOW (10 * MILLISECOND)

static bool only_keeps_awake(const message *passing) {
    return passing->type == MESSAGE_KEEP_AWAKE || passing->type == MESSAGE_OFFER_SOON;
}

static void note_message(event_loop *self, const message *passing) {
    if (passing->type != MESSAGE_PING && !only_keeps_awake(passing)) {
        self->message_at = clock_now();
    }
}

static void receive(event_loop *self, channel_peer from, const message *received) {
    keep_awake_note_message(&self->keep_awake, from, received->type);
    if (received->type == MESSAGE_OFFER_SOON) {
        self->offer_soon_at = clock_now();
    }
    self->received += received->type != MESSAGE_KEEP_AWAKE;
    if (!only_keeps_awake(received)) {
        note_message(self, received);
        self->hooks.receive(self->hooks.context, from, received, clock_now());
    }
}

static void wake(int wakeup_fd) {
    (void)eventfd_write(wakeup_fd, 1);
}

/* False if more may be waiting. */
static bool drain(event_loop *self) {
    channel_peer from = 0;
    span bytes;
    for (int i = 0; i < MESSAGES_PER_TURN; i++) {
        if (!channel_receive(self->channel, &from, &bytes)) {
            self->has_sent = false;
            return true;
        }
        if (self->hooks.receive_bytes != NULL) {
            self->received++;
            self->hooks.receive_bytes(self->hooks.context, from, bytes);
            continue;
        }
        message received;
        wsync_error error = WSYNC_ERROR_INIT;
        if (message_decode(&received, bytes, &error) == WSYNC_OK) {
            receive(self, from, &received);
        } else {
            log_write(WSYNC_LOG_DEBUG, "ignored a message on endpoint %s: %s",
                      channel_endpoint(self->channel), error.message);
        }
    }
    return false;
}

void event_loop_deliver(event_loop *self) {
    uint64_t received = self->received;
    bool drained = drain(self);
    self->next_tick = self->hooks.tick(self->hooks.context, clock_now());
    if (!drained || (self->has_sent && !drain(self))) {
        self->next_tick = 0;
    }
    if (self->received != received) {
        event_loop_wake(self);
    }
}

void event_loop_wake(event_loop *self) {
    if (self->caller_is_asleep) {
        wake(self->caller_wakeup_fd);
    }
}

void event_loop_wake_from_any_thread(event_loop *self) {
    wake(self->caller_wakeup_fd);
}

/* A negative `descriptor` is not watched. */
static void sleep_on(int wakeup_fd, int descriptor, int64_t longest) {
    struct pollfd watched[] = {{wakeup_fd, POLLIN, 0}, {descriptor, POLLIN, 0}};
    struct timespec limit = clock_timespec(LARGER(longest, 0));
    if (ppoll(watched, COUNT_OF(watched), &limit, NULL) > 0 && watched[0].revents != 0) {
        eventfd_t wakeups = 0;
        (void)eventfd_read(wakeup_fd, &wakeups);
    }
}

static void *run_thread(void *context) {
    event_loop *self = context;
    event_loop_lock(self);
    while (!self->stopping) {
        if (self->hooks.unmap_stale != NULL) {
            self->hooks.unmap_stale(self->hooks.context);
        }
        uint64_t received = self->received;
        event_loop_deliver(self);
        int64_t now = clock_now();
        bool attended = now - self->caller_seen_at < CALLER_PRESENCE;
        /* The thread sleeps for long only on a quiet channel, since waking it costs the caller a
         * system call. */
        self->thread_is_parked = self->caller_is_asleep && now - self->message_at > WAITER_INTERVAL;
        int64_t longest = self->thread_is_parked ? LONGEST_PARKED_SLEEP
                          : attended             ? CALLER_PRESENCE
                                                 : WAITER_INTERVAL;
        /* What has just come must be seen by `unmap_stale`. */
        longest = self->received != received ? 0 : SMALLER(longest, self->next_tick - now);
        int descriptor = attended ? -1 : channel_descriptor(self->channel);
        pthread_mutex_unlock(&self->lock);
        sleep_on(self->thread_wakeup_fd, descriptor, longest);
        event_loop_lock(self);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

wsync_status event_loop_start(event_loop *self, channel *opened, const settings *values,
                              event_loop_hooks hooks, wsync_error *error) {
    self->channel = opened;
    self->hooks = hooks;
    waiter_init(&self->waiter, values->observer, values->observer_context);
    pthread_mutex_init(&self->lock, NULL);
    self->thread_wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    self->caller_wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (self->thread_wakeup_fd < 0 || self->caller_wakeup_fd < 0) {
        return error_from_errno(error, "cannot make an eventfd");
    }
    if (!thread_start(&self->thread, run_thread, self)) {
        return error_from_errno(error, "cannot start the progress thread");
    }
    self->running = true;
    return WSYNC_OK;
}

wsync_status event_loop_start_alone(event_loop *self, const settings *values, wsync_error *error) {
    *self = (event_loop){.lock = PTHREAD_MUTEX_INITIALIZER,
                         .caller_wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    waiter_init(&self->waiter, values->observer, values->observer_context);
    self->is_alone = self->caller_wakeup_fd >= 0;
    return self->is_alone ? WSYNC_OK : error_from_errno(error, "cannot make an eventfd");
}

wsync_status event_loop_sleep(event_loop *self, int64_t longest, wsync_error *error) {
    TRY(waiter_check(&self->waiter, clock_now(), error));
    sleep_on(self->caller_wakeup_fd, -1, SMALLER(longest, WAITER_INTERVAL));
    return WSYNC_OK;
}

void event_loop_stop(event_loop *self) {
    if (self->running) {
        event_loop_lock(self);
        self->stopping = true;
        pthread_mutex_unlock(&self->lock);
        wake(self->thread_wakeup_fd);
        pthread_join(self->thread, NULL);
        self->running = false;
    }
}

void event_loop_destroy(event_loop *self) {
    if (self->is_alone) {
        close(self->caller_wakeup_fd);
        self->is_alone = false;
    }
    if (self->channel == NULL) {
        return;
    }
    event_loop_stop(self);
    channel_close(self->channel);
    close(self->thread_wakeup_fd);
    close(self->caller_wakeup_fd);
    pthread_mutex_destroy(&self->lock);
    blob_destroy(&self->encoded);
    blob_destroy(&self->body);
    self->channel = NULL;
}

bool event_loop_encode_body(event_loop *self, const codec_schema *schema, const void *record,
                            span *body) {
    self->body.size = 0;
    bool is_encoded = codec_encode(schema, record, &self->body, NULL) == WSYNC_OK;
    *body = blob_span(&self->body);
    return is_encoded;
}

channel_result event_loop_send_bytes(event_loop *self, channel_peer to, span bytes) {
    self->has_sent = true;
    return channel_send(self->channel, to, bytes);
}

static channel_result send_message(void *context, channel_peer to, const message *sent) {
    event_loop *self = context;
    if (message_encode(sent, &self->encoded, NULL) != WSYNC_OK) {
        return CHANNEL_FULL;
    }
    channel_result result = event_loop_send_bytes(self, to, blob_span(&self->encoded));
    if (result == CHANNEL_SENT) {
        note_message(self, sent);
    }
    /* ZeroMQ refuses a send to a peer that has closed while its last messages, such as `committed`,
     * are still unread. The machine must hear those first; a later ping then finds the loss. */
    return result == CHANNEL_UNREACHABLE && channel_has_unread(self->channel, to) ? CHANNEL_SENT
                                                                                  : result;
}

channel_result event_loop_send_bulk(event_loop *self, channel_peer to, const message *sent,
                                    channel_bulk load) {
    if (message_encode(sent, &self->encoded, NULL) != WSYNC_OK) {
        load.release(load.data, load.context);
        return CHANNEL_FULL;
    }
    self->has_sent = true;
    return channel_send_bulk(self->channel, to, blob_span(&self->encoded), load);
}

outbox event_loop_outbox(event_loop *self) {
    return (outbox){send_message, self};
}

void event_loop_lock(event_loop *self) {
    pthread_mutex_lock(&self->lock);
}

void event_loop_unlock(event_loop *self) {
    if (self->thread_is_parked && !self->caller_is_asleep) {
        self->thread_is_parked = false;
        wake(self->thread_wakeup_fd);
    }
    /* ZeroMQ's descriptor is edge-triggered, and a send can clear the edge that the thread waits
     * for. */
    if (self->has_sent && !self->stopping) {
        event_loop_deliver(self);
    }
    pthread_mutex_unlock(&self->lock);
}

wsync_status event_loop_wait(event_loop *self, int64_t longest, wsync_error *error) {
    uint64_t received = self->received;
    event_loop_deliver(self);
    int64_t now = clock_now();
    bool has_news = self->received != received;
    bool expects_offer = now - self->offer_soon_at < OFFER_SOON_WINDOW;
    bool spins = expects_offer || now - self->message_at < self->spin_time;
    if (!has_news && (expects_offer || (spins && self->spin_time == GPU_SPIN_TIME))) {
        keep_awake_send(&self->keep_awake, event_loop_outbox(self), MESSAGE_KEEP_AWAKE, now);
    }
    longest =
        has_news || spins ? 0 : SMALLER(SMALLER(longest, WAITER_INTERVAL), self->next_tick - now);
    self->caller_is_asleep = longest > 0;
    self->caller_seen_at = now + LARGER(longest, 0);
    int descriptor = channel_descriptor(self->channel);
    pthread_mutex_unlock(&self->lock);

    wsync_status status = waiter_check(&self->waiter, now, error);
    if (status == WSYNC_OK && longest > 0) {
        sleep_on(self->caller_wakeup_fd, descriptor, longest);
    } else if (!has_news) {
        sched_yield();
    }

    event_loop_lock(self);
    self->caller_is_asleep = false;
    if (longest > 0) {
        self->caller_seen_at = clock_now();
        event_loop_deliver(self);
    }
    return status;
}

wsync_status event_loop_poll(event_loop *self, wsync_error *error) {
    event_loop_deliver(self);
    int64_t now = self->caller_seen_at = clock_now();
    pthread_mutex_unlock(&self->lock);
    wsync_status status = waiter_check(&self->waiter, now, error);
    event_loop_lock(self);
    return status;
}

void event_loop_set_eager(event_loop *self, bool eager, bool has_gpu) {
    self->spin_time = !eager ? 0 : has_gpu ? GPU_SPIN_TIME : HOST_SPIN_TIME;
}

void event_loop_offer_soon(event_loop *self) {
    if (pthread_mutex_trylock(&self->lock) == 0) {
        self->caller_seen_at = clock_now();
        keep_awake_send(&self->keep_awake, event_loop_outbox(self), MESSAGE_OFFER_SOON,
                        self->caller_seen_at);
        /* Nothing is delivered here. The caller's next wait, or the thread's next tick, finds any
         * message whose edge the send cleared. */
        pthread_mutex_unlock(&self->lock);
    }
}

int64_t event_loop_gpu_wait(int64_t since) {
    return clock_now() - since < GPU_SPIN_TIME ? 0 : 200 * MICROSECOND;
}

void event_loop_cancel(event_loop *self) {
    int callers_errno = errno;
    atomic_store(&self->waiter.cancelled, true);
    wake(self->caller_wakeup_fd);
    errno = callers_errno;
}

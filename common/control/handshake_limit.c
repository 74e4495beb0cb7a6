#include "common/control/handshake_limit.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/thread.h"
#include "common/control/endpoint_lock.h"
#include "common/control/zeromq.h"

#define WARNING_INTERVAL (60 * SECOND)
/* Even when descriptors have run out, a handshake is given this long, since it may be a real
 * peer's. */
#define USUAL_HANDSHAKE SECOND

enum {
    HANDSHAKE_MS = 10000,
    MOST_HANDSHAKES = 1024,
    SHARE_OF_DESCRIPTORS = 4 /* a quarter */
};

typedef struct handshake {
    int descriptor;
    ino_t inode;
    int64_t accepted_at;
} handshake;

struct handshake_limit {
    const char *endpoint;
    void *socket;
    int listening; /* ZeroMQ's */
    int wakeup_fd; /* an eventfd */
    int spare;     /* a copy of it, so that close_oldest has a descriptor when none are free */
    int events_descriptor;
    pthread_t thread;
    bool is_running;
    channel_peer *passed; /* the last peer heard on each descriptor; not for our thread */
    size_t passed_count;
    size_t passed_capacity;

    pthread_mutex_t lock; /* for all below */
    bool is_stopping;
    void *events;
    handshake waiting[MOST_HANDSHAKES + 1]; /* oldest first */
    size_t count;
    int64_t warns_of_closing_at;
    int64_t warns_of_accept_at;
};

static void forget(handshake_limit *self, int descriptor) {
    size_t kept = 0;
    int64_t passed_before = clock_now() - HANDSHAKE_MS * MILLISECOND;
    for (const handshake *next = self->waiting; next < self->waiting + self->count; next++) {
        if (next->descriptor != descriptor && next->accepted_at > passed_before) {
            self->waiting[kept++] = *next;
        }
    }
    self->count = kept;
}

static bool is_time_to_warn(int64_t *at) {
    int64_t now = clock_now();
    bool is_due = now >= *at;
    *at = is_due ? now + WARNING_INTERVAL : *at;
    return is_due;
}

static bool is_on_port_of(int accepted, int listening) {
    socket_address ends[2] = {{.size = sizeof ends[0].ipv6}, {.size = sizeof ends[0].ipv6}};
    /* Both families keep the port in the same place. */
    return getsockname(accepted, &ends[0].any, &ends[0].size) == 0 &&
           getsockname(listening, &ends[1].any, &ends[1].size) == 0 &&
           ends[0].any.sa_family == ends[1].any.sa_family &&
           ends[0].ipv4.sin_port == ends[1].ipv4.sin_port;
}

/* ZeroMQ may close the descriptor at any moment, and anything may then get its number. So this
 * duplicates it, checks that the duplicate is still that connection, and shuts the duplicate
 * down. */
static void close_oldest(handshake_limit *self) {
    handshake oldest = self->waiting[0];
    forget(self, oldest.descriptor);
    struct stat facts;
    if (dup3(oldest.descriptor, self->spare, O_CLOEXEC) >= 0 && fstat(self->spare, &facts) == 0 &&
        facts.st_ino == oldest.inode && is_on_port_of(self->spare, self->listening)) {
        (void)shutdown(self->spare, SHUT_RDWR);
    }
    (void)dup3(self->wakeup_fd, self->spare, O_CLOEXEC);
    if (is_time_to_warn(&self->warns_of_closing_at)) {
        log_write(WSYNC_LOG_WARNING,
                  "endpoint %s is closing the oldest of %zu connections that have not finished "
                  "their handshake, to make room for others; a firewall can keep such clients out",
                  self->endpoint, self->count + 1);
    }
}

static size_t most_handshakes(void) {
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    (void)getrlimit(RLIMIT_NOFILE, &limit);
    return SMALLER(LARGER(limit.rlim_cur / SHARE_OF_DESCRIPTORS, 1), MOST_HANDSHAKES);
}

static void note_accepted(handshake_limit *self, int descriptor) {
    struct stat facts;
    if (fstat(descriptor, &facts) == 0) {
        self->waiting[self->count++] = (handshake){descriptor, facts.st_ino, clock_now()};
    }
    for (size_t most = most_handshakes(); self->count > most;) {
        close_oldest(self);
    }
}

static void note_failed_accept(handshake_limit *self, int cause) {
    if (cause != EMFILE && cause != ENFILE) {
        return;
    }
    if (is_time_to_warn(&self->warns_of_accept_at)) {
        endpoint_warn_of_accept(self->endpoint, cause);
    }
    if (self->count > 0 && clock_now() - self->waiting[0].accepted_at > USUAL_HANDSHAKE) {
        close_oldest(self);
    }
}

/* With the lock held. False if more may be waiting: while accepting fails, events never stop. */
static bool read_events(handshake_limit *self) {
    zeromq_event event;
    for (int i = 0; i < 4 * MOST_HANDSHAKES; i++) {
        if (!zeromq_events_next(self->events, &event)) {
            return true;
        }
        forget(self, event.kind == ZMQ_EVENT_ACCEPT_FAILED ? -1 : event.value);
        if (event.kind == ZMQ_EVENT_ACCEPTED) {
            note_accepted(self, event.value);
        } else if (event.kind == ZMQ_EVENT_ACCEPT_FAILED) {
            note_failed_accept(self, event.value);
        }
    }
    return false;
}

static void *run_thread(void *context) {
    handshake_limit *self = context;
    struct pollfd polled[] = {{self->wakeup_fd, POLLIN, 0}, {self->events_descriptor, POLLIN, 0}};
    for (bool goes_on = true; goes_on;) {
        eventfd_t count = 0;
        (void)eventfd_read(self->wakeup_fd, &count);
        pthread_mutex_lock(&self->lock);
        goes_on = !self->is_stopping;
        bool is_drained = read_events(self);
        pthread_mutex_unlock(&self->lock);
        (void)poll(polled, COUNT_OF(polled), !goes_on ? 0 : is_drained ? -1 : 1);
    }
    return NULL;
}

wsync_status handshake_limit_start(void *context, void *socket, int listening, const char *endpoint,
                                   handshake_limit **made, wsync_error *error) {
    handshake_limit *self = calloc(1, sizeof *self);
    if (self == NULL) {
        return error_no_memory(error);
    }
    self->endpoint = endpoint;
    self->socket = socket;
    self->listening = listening;
    pthread_mutex_init(&self->lock, NULL);
    self->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    self->spare = fcntl(self->wakeup_fd, F_DUPFD_CLOEXEC, 0);
    size_t size = sizeof self->events_descriptor;
    int kinds = ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_ACCEPT_FAILED | ZMQ_EVENT_DISCONNECTED;
    self->is_running = self->spare >= 0 && zeromq_set(socket, ZMQ_HANDSHAKE_IVL, HANDSHAKE_MS) &&
                       zeromq_events_open(context, socket, kinds, MOST_HANDSHAKES, &self->events) &&
                       zmq_getsockopt(self->events, ZMQ_FD, &self->events_descriptor, &size) == 0 &&
                       thread_start(&self->thread, run_thread, self);
    if (!self->is_running) {
        wsync_status status = zeromq_failure(error, "report connections");
        handshake_limit_stop(self);
        return status;
    }
    *made = self;
    return WSYNC_OK;
}

void handshake_limit_note_message(handshake_limit *self, int descriptor, channel_peer peer) {
    size_t place = (size_t)descriptor;
    if (descriptor < 0 || (place < self->passed_count && self->passed[place] == peer)) {
        return;
    }
    if (array_reserve(&self->passed, &self->passed_capacity, place + 1, sizeof(channel_peer))) {
        while (self->passed_count <= place) {
            self->passed[self->passed_count++] = 0;
        }
        self->passed[place] = peer;
    }
    pthread_mutex_lock(&self->lock);
    /* This connection's ACCEPTED event may still be unread. If events remain afterwards, our read
     * has cleared the descriptor that the thread polls, so wake it. */
    if (!read_events(self)) {
        (void)eventfd_write(self->wakeup_fd, 1);
    }
    forget(self, descriptor);
    pthread_mutex_unlock(&self->lock);
}

void handshake_limit_stop(handshake_limit *self) {
    if (self == NULL) {
        return;
    }
    /* While the thread still reads, since ZeroMQ's may be waiting for room in the queue. */
    zmq_socket_monitor(self->socket, NULL, 0);
    if (self->is_running) {
        pthread_mutex_lock(&self->lock);
        self->is_stopping = true;
        pthread_mutex_unlock(&self->lock);
        (void)eventfd_write(self->wakeup_fd, 1);
        pthread_join(self->thread, NULL);
    }
    if (self->events != NULL) {
        zmq_close(self->events);
    }
    close(self->spare);
    close(self->wakeup_fd);
    pthread_mutex_destroy(&self->lock);
    free(self->passed);
    free(self);
}

#include "common/control/local_listener.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/thread.h"
#include "common/control/endpoint_lock.h"
#include "common/control/zmtp.h"

enum {
    ACCEPT_RETRY_MS = 100,
    /* What epoll reports besides peers. */
    LISTENING = 1,
    STOP_WAKEUP_FD = 2
};

typedef struct connection {
    channel_peer peer; /* 0 for a free place */
    int socket;
    bool awaits_room;
    zmtp_reader reader;
    zmtp_writer writer;
} connection;

typedef struct unread_message {
    channel_peer peer;
    blob bytes;
} unread_message;

struct local_listener {
    const char *endpoint;
    uint64_t largest_message;
    int listening;
    int poller;
    int stop_wakeup_fd; /* eventfds */
    int unread_wakeup_fd;
    pthread_t thread;
    bool is_running;
    int64_t accepts_at; /* when the thread retries a failed accept; 0 if none failed */
    bool has_warned;
    blob received; /* the caller's: the last message */

    pthread_mutex_t lock; /* for all below */
    pthread_cond_t has_room;
    int64_t stops_at; /* 0 until it is closed */
    connection *connections;
    size_t count;
    size_t capacity;
    uint32_t accepted;
    unread_message unread[CHANNEL_QUEUED_MESSAGES];
    size_t first_unread;
    size_t unread_count;
    bool is_signalled; /* `unread_wakeup_fd` is readable */
};

static bool set_polling(const local_listener *self, int operation, int descriptor, uint32_t events,
                        uint64_t label) {
    struct epoll_event wanted = {.events = events, .data.u64 = label};
    return epoll_ctl(self->poller, operation, descriptor, &wanted) == 0;
}

/* A peer's low 32 bits are its index in the array, and the high ones count accepted connections. */
static connection *find(const local_listener *self, channel_peer peer) {
    size_t place = (uint32_t)peer;
    return peer != 0 && place < self->count && self->connections[place].peer == peer
               ? &self->connections[place]
               : NULL;
}

static void disconnect(const local_listener *self, connection *ended) {
    /* Closing does not take the socket out of the epoll while a forked child has a copy. */
    (void)set_polling(self, EPOLL_CTL_DEL, ended->socket, 0, 0);
    close(ended->socket);
    zmtp_reader_destroy(&ended->reader);
    zmtp_writer_destroy(&ended->writer);
    *ended = (connection){0};
}

static void poll_for_room(const local_listener *self, connection *to) {
    bool awaits_room = to->writer.count > 0;
    if (awaits_room != to->awaits_room &&
        set_polling(self, EPOLL_CTL_MOD, to->socket, EPOLLIN | (awaits_room ? EPOLLOUT : 0),
                    to->peer)) {
        to->awaits_room = awaits_room;
    }
}

static bool is_own_user(int socket) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

static bool admit(local_listener *self, int socket) {
    size_t place = 0;
    while (place < self->count && self->connections[place].peer != 0) {
        place++;
    }
    self->accepted = self->accepted % UINT32_MAX + 1;
    channel_peer peer = (uint64_t)self->accepted << 32 | place;
    if (!is_own_user(socket) ||
        !array_reserve(&self->connections, &self->capacity, place + 1, sizeof(connection)) ||
        !zmtp_greet(socket) || !set_polling(self, EPOLL_CTL_ADD, socket, EPOLLIN, peer)) {
        return false;
    }
    self->connections[place] = (connection){.peer = peer, .socket = socket};
    self->count = LARGER(self->count, place + 1);
    return true;
}

/* A connection that cannot be accepted waits in the kernel's queue. */
static void accept_next(local_listener *self) {
    int socket = accept4(self->listening, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket >= 0) {
        self->has_warned = false;
        if (!admit(self, socket)) {
            close(socket);
        }
    } else if (errno != EAGAIN && errno != ECONNABORTED) {
        if (!self->has_warned) {
            endpoint_warn_of_accept(self->endpoint, errno);
        }
        self->has_warned = true;
        self->accepts_at = clock_now() + ACCEPT_RETRY_MS * MILLISECOND;
        (void)set_polling(self, EPOLL_CTL_MOD, self->listening, 0, LISTENING);
    }
}

/* False if the connection is over. Only this thread moves or ends connections, so `from` stays
 * valid while the wait for room releases the lock. */
static bool read_messages(local_listener *self, connection *from) {
    zmtp_result result = zmtp_reader_fill(&from->reader, from->socket);
    while (result == ZMTP_DONE) {
        while (self->unread_count == CHANNEL_QUEUED_MESSAGES && self->stops_at == 0) {
            pthread_cond_wait(&self->has_room, &self->lock);
        }
        self->unread_count = self->stops_at == 0 ? self->unread_count : 0;
        unread_message *last =
            &self->unread[(self->first_unread + self->unread_count) % CHANNEL_QUEUED_MESSAGES];
        result = zmtp_reader_next(&from->reader, self->largest_message, &last->bytes);
        last->peer = from->peer;
        self->unread_count += result == ZMTP_DONE;
        if (result == ZMTP_DONE && !self->is_signalled) {
            self->is_signalled = eventfd_write(self->unread_wakeup_fd, 1) == 0;
        }
    }
    return result == ZMTP_WAITS;
}

static void handle(local_listener *self, struct epoll_event event) {
    connection *ready = find(self, event.data.u64);
    if (event.data.u64 == LISTENING) {
        accept_next(self);
    } else if (ready != NULL && (event.events & ~EPOLLOUT) != 0 && !read_messages(self, ready)) {
        disconnect(self, ready);
    } else if (ready != NULL && (event.events & EPOLLOUT) != 0) {
        zmtp_writer_flush(&ready->writer, ready->socket);
        poll_for_room(self, ready);
    }
}

static bool is_finished(const local_listener *self) {
    bool has_unsent = false;
    for (size_t i = 0; self->stops_at != 0 && i < self->count; i++) {
        has_unsent |= self->connections[i].writer.count > 0;
    }
    return self->stops_at != 0 && (!has_unsent || clock_now() >= self->stops_at);
}

static void *run_thread(void *context) {
    local_listener *self = context;
    pthread_mutex_lock(&self->lock);
    while (!is_finished(self)) {
        int longest = self->accepts_at != 0 || self->stops_at != 0 ? ACCEPT_RETRY_MS : -1;
        pthread_mutex_unlock(&self->lock);
        struct epoll_event events[64];
        int count = epoll_wait(self->poller, events, COUNT_OF(events), longest);
        if (self->accepts_at != 0 && clock_now() >= self->accepts_at &&
            set_polling(self, EPOLL_CTL_MOD, self->listening, EPOLLIN, LISTENING)) {
            self->accepts_at = 0;
        }
        pthread_mutex_lock(&self->lock);
        for (int i = 0; i < count; i++) {
            handle(self, events[i]);
        }
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

wsync_status local_listener_start(int listening, const char *endpoint, uint64_t largest_message,
                                  local_listener **made, wsync_error *error) {
    local_listener *self = calloc(1, sizeof *self);
    if (self == NULL) {
        close(listening);
        return error_no_memory(error);
    }
    self->endpoint = endpoint;
    self->largest_message = largest_message;
    self->listening = listening;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->has_room, NULL);
    self->poller = epoll_create1(EPOLL_CLOEXEC);
    self->stop_wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    self->unread_wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    self->is_running =
        self->poller >= 0 && self->stop_wakeup_fd >= 0 && self->unread_wakeup_fd >= 0 &&
        set_polling(self, EPOLL_CTL_ADD, listening, EPOLLIN, LISTENING) &&
        set_polling(self, EPOLL_CTL_ADD, self->stop_wakeup_fd, EPOLLIN | EPOLLET, STOP_WAKEUP_FD) &&
        thread_start(&self->thread, run_thread, self);
    if (!self->is_running) {
        wsync_status status = error_from_errno(error, "cannot set_polling the socket");
        local_listener_close(self);
        return status;
    }
    *made = self;
    return WSYNC_OK;
}

void local_listener_close(local_listener *self) {
    if (self == NULL) {
        return;
    }
    if (self->is_running) {
        pthread_mutex_lock(&self->lock);
        self->stops_at = clock_now() + CHANNEL_LINGER_MS * MILLISECOND;
        pthread_cond_signal(&self->has_room);
        pthread_mutex_unlock(&self->lock);
        (void)eventfd_write(self->stop_wakeup_fd, 1);
        pthread_join(self->thread, NULL);
    }
    /* First, so that a connector that is disconnected below cannot connect again. */
    close(self->listening);
    for (size_t i = 0; i < self->count; i++) {
        if (self->connections[i].peer != 0) {
            disconnect(self, &self->connections[i]);
        }
    }
    for (size_t i = 0; i < COUNT_OF(self->unread); i++) {
        blob_destroy(&self->unread[i].bytes);
    }
    blob_destroy(&self->received);
    close(self->poller);
    close(self->stop_wakeup_fd);
    close(self->unread_wakeup_fd);
    pthread_cond_destroy(&self->has_room);
    pthread_mutex_destroy(&self->lock);
    free(self->connections);
    free(self);
}

/* A peer that has closed stays reachable until the thread has read its last message. */
channel_result local_listener_send(local_listener *self, channel_peer peer, span message,
                                   const channel_bulk *bulk) {
    pthread_mutex_lock(&self->lock);
    connection *to = find(self, peer);
    channel_result result = CHANNEL_UNREACHABLE;
    if (to != NULL) {
        bool is_queued = to->writer.count < CHANNEL_QUEUED_MESSAGES &&
                         zmtp_writer_add(&to->writer, message, bulk);
        result = is_queued ? CHANNEL_SENT : CHANNEL_FULL;
        /* Bulk bytes are left to the thread, so that the caller can pack the next ones. */
        if (bulk == NULL && !to->awaits_room) {
            zmtp_writer_flush(&to->writer, to->socket);
        }
        poll_for_room(self, to);
    }
    pthread_mutex_unlock(&self->lock);
    if (result != CHANNEL_SENT && bulk != NULL) {
        bulk->release(bulk->data, bulk->context);
    }
    return result;
}

bool local_listener_receive(local_listener *self, channel_peer *peer, span *message) {
    pthread_mutex_lock(&self->lock);
    bool has_message = self->unread_count > 0;
    if (has_message) {
        unread_message *first = &self->unread[self->first_unread];
        blob_destroy(&self->received);
        *peer = first->peer;
        self->received = first->bytes;
        *message = blob_span(&self->received);
        first->bytes = (blob){0};
        self->first_unread = (self->first_unread + 1) % CHANNEL_QUEUED_MESSAGES;
        self->unread_count--;
        pthread_cond_signal(&self->has_room);
    } else if (self->is_signalled) {
        eventfd_t count = 0;
        self->is_signalled = eventfd_read(self->unread_wakeup_fd, &count) != 0;
    }
    pthread_mutex_unlock(&self->lock);
    return has_message;
}

bool local_listener_has_unread(local_listener *self) {
    pthread_mutex_lock(&self->lock);
    bool has_unread = self->unread_count > 0;
    pthread_mutex_unlock(&self->lock);
    return has_unread;
}

int local_listener_descriptor(const local_listener *self) {
    return self->unread_wakeup_fd;
}

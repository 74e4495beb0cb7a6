#include "common/control/connector.h"

#include <stdlib.h>
#include <sys/epoll.h>

#include "common/base/clock.h"

/* A socket reconnects only while it is being read, so even idle ones are read this often. */
#define READ_ALL_INTERVAL (100 * MILLISECOND)

enum {
    MOST_ZEROMQ_SOCKETS = 16384 /* each of our sockets takes three */
};

typedef struct entry {
    connector_socket *socket; /* NULL if it has been removed */
    bool needs_read;          /* a message may wait, whether or not its descriptor shows that */
} entry;

struct connector {
    void *context;
    entry *entries; /* by number */
    size_t count;
    size_t capacity;
    int poller; /* an epoll over all sockets; -1 until a second one is added */
    unsigned added;
    size_t last_read;
    int64_t read_all_at;
};

wsync_status connector_open(const settings *values, const channel_address *address, bool moves_bulk,
                            connector **made, wsync_error *error) {
    connector *self = *made = calloc(1, sizeof *self);
    if (!self) {
        return error_no_memory(error);
    }
    self->poller = -1;
    if (!array_reserve(&self->entries, &self->capacity, 1, sizeof(entry))) {
        return error_no_memory(error);
    }
    self->entries[self->count++] = (entry){0};
    TRY(zeromq_context_create(moves_bulk && address->is_tcp, &self->context, error));
    if (moves_bulk) {
        zmq_ctx_set(self->context, ZMQ_MAX_SOCKETS, MOST_ZEROMQ_SOCKETS);
    }
    return connector_socket_open(self->context, values, address, NULL, 0, &self->entries[0].socket,
                                 error);
}

void connector_close(connector *self) {
    if (!self) {
        return;
    }
    while (self->count > 0) {
        connector_socket_close(self->entries[--self->count].socket);
    }
    if (self->poller >= 0) {
        close(self->poller);
    }
    if (self->context) {
        TEMP_FAILURE_RETRY(zmq_ctx_term(self->context));
    }
    free(self->entries);
    free(self);
}

static wsync_status poll_socket(int poller, const connector_socket *socket, channel_peer number,
                                wsync_error *error) {
    struct epoll_event wanted = {.events = EPOLLIN, .data.u64 = number};
    return poller >= 0 && epoll_ctl(poller, EPOLL_CTL_ADD, connector_socket_descriptor(socket),
                                    &wanted) == 0
               ? WSYNC_OK
               : error_from_errno(error, "cannot poll another socket");
}

static wsync_status start_poller(connector *self, wsync_error *error) {
    int poller = epoll_create1(EPOLL_CLOEXEC);
    wsync_status status = poll_socket(poller, self->entries[0].socket, 0, error);
    if (status == WSYNC_OK) {
        self->poller = poller;
    } else if (poller >= 0) {
        close(poller);
    }
    return status;
}

wsync_status connector_add(connector *self, const settings *values, const channel_address *address,
                           channel_peer *number, wsync_error *error) {
    if (!array_reserve(&self->entries, &self->capacity, self->count + 1, sizeof(entry))) {
        return error_no_memory(error);
    }
    size_t unused = 1;
    while (unused < self->count && self->entries[unused].socket) {
        unused++;
    }
    /* Left to itself, ZeroMQ gives sockets that are opened together the same thread. */
    unsigned thread = ++self->added % (unsigned)zmq_ctx_get(self->context, ZMQ_IO_THREADS);
    connector_socket *socket = NULL;
    TRY(connector_socket_open(self->context, values, address, self->entries[0].socket,
                              UINT64_C(1) << thread, &socket, error));
    wsync_status status = self->poller < 0 ? start_poller(self, error) : WSYNC_OK;
    if (status == WSYNC_OK) {
        status = poll_socket(self->poller, socket, unused, error);
    }
    if (status != WSYNC_OK) {
        connector_socket_close(socket);
        return status;
    }
    self->entries[unused] = (entry){socket, true};
    self->count = LARGER(self->count, unused + 1);
    *number = unused;
    return WSYNC_OK;
}

void connector_remove(connector *self, channel_peer number) {
    connector_socket *socket = self->entries[number].socket;
    (void)epoll_ctl(self->poller, EPOLL_CTL_DEL, connector_socket_descriptor(socket), NULL);
    connector_socket_close(socket);
    self->entries[number] = (entry){0};
}

/* Any use may clear the readiness of the socket's descriptor while a message waits. */
connector_socket *connector_use(connector *self, channel_peer number) {
    self->entries[number].needs_read = true;
    return self->entries[number].socket;
}

static bool read_marked(connector *self, channel_peer *number, span *message) {
    for (size_t i = 1; i < self->count; i++) {
        self->last_read = self->last_read % (self->count - 1) + 1;
        entry *next = &self->entries[self->last_read];
        if (next->needs_read && next->socket && connector_socket_receive(next->socket, message)) {
            *number = self->last_read;
            return true;
        }
        next->needs_read = false;
    }
    return false;
}

static void mark_ready(connector *self) {
    struct epoll_event ready[64];
    int count = epoll_wait(self->poller, ready, COUNT_OF(ready), 0);
    for (int i = 0; i < count; i++) {
        self->entries[ready[i].data.u64].needs_read = true;
    }
    int64_t now = clock_now();
    if (now - self->read_all_at > READ_ALL_INTERVAL) {
        self->read_all_at = now;
        for (size_t i = 0; i < self->count; i++) {
            self->entries[i].needs_read = true;
        }
    }
}

bool connector_receive(connector *self, channel_peer *number, span *message) {
    *number = 0;
    if (connector_socket_receive(self->entries[0].socket, message) ||
        read_marked(self, number, message)) {
        return true;
    }
    if (self->count > 1) {
        mark_ready(self);
    }
    return read_marked(self, number, message);
}

int connector_descriptor(const connector *self) {
    return self->poller >= 0 ? self->poller : connector_socket_descriptor(self->entries[0].socket);
}

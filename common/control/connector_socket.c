#include "common/control/connector_socket.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/control/auth.h"
#include "common/control/receive_progress.h"

/* After a connection ends, ZeroMQ has given up unless it reports a retry within this time. */
#define RETRY_REPORT_TIME (250 * MILLISECOND)

enum {
    FIRST_RETRY_MS = 10,
    LAST_RETRY_MS = 100,
    LAST_LOOKUP_RETRY_MS = 1000,
    CONNECT_TIMEOUT_MS = 3000,
    /* A listener with another key just closes the connection, as does one that is exiting. Only
     * the one with another key does so this many times in a row. */
    REJECTIONS_TO_BE_SURE = 5,
    REPORTED_EVENTS = ZMQ_EVENT_CONNECTED | ZMQ_EVENT_CONNECT_RETRIED | ZMQ_EVENT_DISCONNECTED |
                      ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL |
                      ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH
};

struct connector_socket {
    void *context; /* borrowed */
    void *socket;
    void *events;
    int descriptor;
    char endpoint[SETTINGS_TEXT_BYTES];
    channel_address address;
    char target[300]; /* the address as ZeroMQ takes it */
    auth auth;
    zmq_msg_t received;
    zmq_msg_t bulk_frame;
    bool heard_other_user; /* the last message came from another user's local listener */
    bool connected;
    int64_t lost_at;         /* 0 unless a connection has ended and ZeroMQ has not tried again */
    unsigned rejections;     /* handshakes in a row that the other end broke off */
    bool has_found_listener; /* the other end is a listener, and not just a forwarded port */
    void *probe;             /* a plain connection, which finds that out */
    receive_progress progress;
};

/* AF_UNSPEC for a name that has not been found. Only if it `may_wait` does it ask a name server. */
static int find_family(const channel_address *address, const char *host, bool may_wait) {
    if (!may_wait) {
        return strchr(host, ':')                                     ? AF_INET6
               : inet_pton(AF_INET, host, &(struct in_addr){0}) == 1 ? AF_INET
                                                                     : AF_UNSPEC;
    }
    socket_address resolved;
    wsync_error failure = WSYNC_ERROR_INIT;
    if (channel_address_resolve(address, &resolved, &failure) != WSYNC_OK) {
        log_write(WSYNC_LOG_WARNING, "%s; trying again until the wait ends", failure.message);
        return AF_UNSPEC;
    }
    return resolved.any.sa_family;
}

/* The target keeps the host's name, which ZeroMQ looks up for each attempt: a restarted listener
 * may have another address, and a scheduler may not have made the name yet. */
static bool set_tcp_target(connector_socket *self, const channel_address *address, bool may_wait) {
    const char *host = strcmp(address->host, "*") == 0 ? "127.0.0.1" : address->host;
    int family = find_family(address, host, may_wait);
    bool bracket = strchr(host, ':') != NULL;
    snprintf(self->target, sizeof self->target, "tcp://%s%s%s:%u", bracket ? "[" : "", host,
             bracket ? "]" : "", address->port);
    return zeromq_set(self->socket, ZMQ_IPV6, family == AF_INET6) &&
           zeromq_set(self->socket, ZMQ_CONNECT_TIMEOUT, CONNECT_TIMEOUT_MS) &&
           (family != AF_UNSPEC ||
            zeromq_set(self->socket, ZMQ_RECONNECT_IVL_MAX, LAST_LOOKUP_RETRY_MS));
}

/* Not with ZMQ_IMMEDIATE, which would discard what had arrived but was unread when the connection
 * ended, such as the last message of a listener that then exits. */
static bool connect_to_target(connector_socket *self) {
    return UNINTERRUPTED(zmq_connect(self->socket, self->target));
}

static void stop_probing(connector_socket *self) {
    if (self->probe) {
        zmq_close(self->probe);
        self->probe = NULL;
    }
}

static bool start_probing(connector_socket *self) {
    int ipv6 = 0;
    size_t size = sizeof ipv6;
    self->probe = zmq_socket(self->context, ZMQ_STREAM);
    return self->probe && zeromq_set(self->probe, ZMQ_LINGER, 0) &&
           zeromq_set(self->probe, ZMQ_STREAM_NOTIFY, 0) &&
           zmq_getsockopt(self->socket, ZMQ_IPV6, &ipv6, &size) == 0 &&
           zeromq_set(self->probe, ZMQ_IPV6, ipv6) &&
           UNINTERRUPTED(zmq_connect(self->probe, self->target));
}

/* A forwarded port with nothing behind it yet closes connections just as a listener with another
 * key does. Only a real listener sends a greeting first, so a plain connection tells them apart.
 * Rejections are then counted afresh, since the listener may have started only just now. */
static void probe(connector_socket *self) {
    if (!self->probe && !start_probing(self)) {
        stop_probing(self);
        return;
    }
    char frame = 0;
    if (UNINTERRUPTED(zmq_recv(self->probe, &frame, sizeof frame, ZMQ_DONTWAIT))) {
        stop_probing(self);
        self->has_found_listener = true;
        self->rejections = 0;
    }
}

static void note_event(connector_socket *self, zeromq_event event) {
    switch (event.kind) {
    case ZMQ_EVENT_CONNECTED:
        self->progress = (receive_progress){.descriptor = event.value};
        break;
    case ZMQ_EVENT_CONNECT_RETRIED:
        self->lost_at = 0;
        break;
    case ZMQ_EVENT_DISCONNECTED:
        self->connected = false;
        self->lost_at = clock_now();
        break;
    case ZMQ_EVENT_HANDSHAKE_SUCCEEDED:
        self->connected = true;
        self->rejections = 0;
        self->has_found_listener = false;
        stop_probing(self);
        break;
    case ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL:
        self->rejections += event.value == EPIPE || event.value == ECONNRESET;
        break;
    default:
        self->rejections = REJECTIONS_TO_BE_SURE;
        self->has_found_listener = true;
        stop_probing(self);
    }
}

static void read_events(connector_socket *self) {
    for (zeromq_event event; zeromq_events_next(self->events, &event);) {
        note_event(self, event);
    }
    if (self->address.is_tcp && self->rejections > 0 && !self->has_found_listener) {
        probe(self);
    }
}

/* After a protocol error, such as an oversized frame, ZeroMQ silently stops reconnecting. This
 * connects again only then: while ZeroMQ is still trying, an attempt with unsent messages would
 * outlive zmq_disconnect, leaving two connections whose events cannot be told apart. True if it
 * touched the socket. */
static bool reconnect_if_abandoned(connector_socket *self) {
    if (self->lost_at == 0 || clock_now() - self->lost_at < RETRY_REPORT_TIME) {
        return false;
    }
    TEMP_FAILURE_RETRY(zmq_disconnect(self->socket, self->target));
    self->lost_at = connect_to_target(self) ? 0 : clock_now();
    return true;
}

static wsync_status start(connector_socket *self, const settings *values,
                          const connector_socket *first, uint64_t affinity, wsync_error *error) {
    const channel_address *address = &self->address;
    TRY(zeromq_socket_create(self->context, ZMQ_DEALER, CHANNEL_MAX_MESSAGE_BYTES,
                             address->is_tcp ? values->timeout : 0, &self->socket,
                             &self->descriptor, error));
    void *socket = self->socket;
    bool needs_key = address->is_tcp && values->security != SECURITY_NONE;
    if (needs_key && first && first->address.is_tcp) {
        TRY(auth_copy_connector(&self->auth, &first->auth, first->socket, socket, error));
    } else if (needs_key) {
        TRY(auth_start_connector(&self->auth, values->key_file, socket, error));
    }
    if (address->is_tcp && address->port == 0) {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "port 0 is for listening; connect to the port that the listener reports");
    }
    snprintf(self->target, sizeof self->target, "ipc://%s", address->path);
    /* With no limit on the handshake, a listener that is only stopped never counts as rejecting. */
    bool done = zeromq_set(socket, ZMQ_HANDSHAKE_IVL, 0) &&
                zeromq_set(socket, ZMQ_RECONNECT_IVL, FIRST_RETRY_MS) &&
                zeromq_set(socket, ZMQ_RECONNECT_IVL_MAX, LAST_RETRY_MS) &&
                zmq_setsockopt(socket, ZMQ_AFFINITY, &affinity, sizeof affinity) == 0 &&
                (!address->is_tcp || set_tcp_target(self, address, first == NULL)) &&
                /* With a limit on unread events, ZeroMQ's thread would wait for our next call. */
                zeromq_events_open(self->context, socket, REPORTED_EVENTS, 0, &self->events) &&
                connect_to_target(self);
    return done ? WSYNC_OK : zeromq_failure(error, "connect");
}

wsync_status connector_socket_open(void *context, const settings *values,
                                   const channel_address *address, const connector_socket *first,
                                   uint64_t affinity, connector_socket **made, wsync_error *error) {
    connector_socket *self = calloc(1, sizeof *self);
    if (!self) {
        return error_no_memory(error);
    }
    self->context = context;
    self->address = *address;
    memcpy(self->endpoint, values->endpoint, sizeof self->endpoint);
    zmq_msg_init(&self->received);
    zmq_msg_init(&self->bulk_frame);
    wsync_status status = start(self, values, first, affinity, error);
    if (status != WSYNC_OK) {
        connector_socket_close(self);
        return status;
    }
    *made = self;
    return WSYNC_OK;
}

void connector_socket_close(connector_socket *self) {
    if (!self) {
        return;
    }
    zmq_msg_close(&self->received);
    zmq_msg_close(&self->bulk_frame);
    if (self->events) {
        if (!connector_socket_is_connected(self)) {
            (void)zeromq_set(self->socket, ZMQ_LINGER, 0);
        }
        stop_probing(self);
        /* In this order: with no reader, the next event would block ZeroMQ's thread for ever. */
        zmq_socket_monitor(self->socket, NULL, 0);
        zmq_close(self->events);
    }
    if (self->socket) {
        zmq_close(self->socket);
    }
    free(self);
}

static bool send_request_frame(connector_socket *self, span bytes, bool is_last) {
    return UNINTERRUPTED(
        zmq_send(self->socket, bytes.data, bytes.size, ZMQ_DONTWAIT | (is_last ? 0 : ZMQ_SNDMORE)));
}

channel_result connector_socket_send(connector_socket *self, span message) {
    if (!connector_socket_is_connected(self)) {
        return CHANNEL_UNREACHABLE;
    }
    /* ZeroMQ's queue counts messages, so it takes all the frames or none. */
    for (bool is_last = false; !is_last;) {
        span frame = {message.data, SMALLER(message.size, (size_t)CHANNEL_REQUEST_FRAME_BYTES)};
        is_last = frame.size == message.size;
        if (!send_request_frame(self, frame, is_last)) {
            zeromq_refresh(self->socket);
            if (!send_request_frame(self, frame, is_last)) {
                return CHANNEL_FULL;
            }
        }
        message = is_last ? message : (span){frame.data + frame.size, message.size - frame.size};
    }
    return CHANNEL_SENT;
}

/* A message is its first frame, and its bulk frame the second. ZeroMQ has any others already, and
 * they are dropped. */
static void take_extra_frames(connector_socket *self) {
    zmq_msg_t extra;
    zmq_msg_init(&extra);
    zmq_msg_move(&self->bulk_frame, &extra);
    bool more = zmq_msg_more(&self->received) && zeromq_receive(self->socket, &self->bulk_frame) &&
                zmq_msg_more(&self->bulk_frame);
    while (more) {
        more = zeromq_receive(self->socket, &extra) && zmq_msg_more(&extra);
    }
    zmq_msg_close(&extra);
}

bool connector_socket_receive(connector_socket *self, span *message) {
    do {
        while (zeromq_receive(self->socket, &self->received)) {
            take_extra_frames(self);
            receive_progress_count(&self->progress,
                                   zmq_msg_size(&self->received) + zmq_msg_size(&self->bulk_frame));
            self->heard_other_user = !self->address.is_tcp && !auth_is_own_user(&self->received);
            if (!self->heard_other_user) {
                *message = zeromq_bytes(&self->received);
                return true;
            }
        }
        read_events(self);
    } while (reconnect_if_abandoned(self));
    return false;
}

bool connector_socket_has_unread(connector_socket *self) {
    return zeromq_refresh(self->socket);
}

void connector_socket_take_bulk_frame(connector_socket *self, zmq_msg_t *into) {
    zmq_msg_move(into, &self->bulk_frame);
}

int connector_socket_descriptor(const connector_socket *self) {
    return self->descriptor;
}

bool connector_socket_is_connected(connector_socket *self) {
    read_events(self);
    return self->connected;
}

int64_t connector_socket_progress(connector_socket *self, int64_t now) {
    return connector_socket_is_connected(self) ? receive_progress_time(&self->progress, now) : 0;
}

static bool belongs_to_another_user(const connector_socket *self) {
    struct stat about;
    return self->heard_other_user ||
           (!self->address.is_tcp && !self->connected && stat(self->address.path, &about) == 0 &&
            about.st_uid != geteuid());
}

wsync_status connector_socket_check(connector_socket *self, wsync_error *error) {
    read_events(self);
    if (belongs_to_another_user(self)) {
        return error_set(error, WSYNC_ERR_AUTH, "authentication failed: %s belongs to another user",
                         self->endpoint);
    }
    if (self->rejections < REJECTIONS_TO_BE_SURE ||
        (self->address.is_tcp && !self->has_found_listener)) {
        return WSYNC_OK;
    }
    if (!self->address.is_tcp) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "what listens at %s is not weightsync",
                         self->endpoint);
    }
    if (self->auth.key_path[0] == '\0') {
        return error_set(error, WSYNC_ERR_AUTH,
                         "authentication failed: %s refuses security = none; both ends need the "
                         "same `security`",
                         self->endpoint);
    }
    return error_set(error, WSYNC_ERR_AUTH,
                     "authentication failed: %s does not accept the key %s; both ends need the "
                     "same key_file and `security`",
                     self->endpoint, self->auth.key_path);
}

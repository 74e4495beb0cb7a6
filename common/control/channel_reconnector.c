#include "common/control/channel_reconnector.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/control/channel_events.h"

/* Time for ZeroMQ to say that it will retry, and the pause between attempts when it will not. */
#define REVIVE_AFTER (250 * MILLISECOND)

enum {
    FIRST_RETRY_MS = 10,
    LAST_RETRY_MS = 100,
    LAST_LOOKUP_RETRY_MS = 1000,
    CONNECT_TIMEOUT_MS = 3000,
    /* A listener that cannot read our CURVE greeting just hangs up, as does one that is dying. Only
     * the first does it again and again. */
    REJECTIONS_TO_BE_SURE = 5,
    WATCHED_EVENTS = ZMQ_EVENT_CONNECTED | ZMQ_EVENT_CONNECT_RETRIED | ZMQ_EVENT_DISCONNECTED |
                     ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL |
                     ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH
};

/* AF_UNSPEC for a name that has not been found. */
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
static bool aim_at_host(channel_reconnector *self, const channel_address *address, bool may_wait) {
    const char *host = strcmp(address->host, "*") == 0 ? "127.0.0.1" : address->host;
    int family = find_family(address, host, may_wait);
    bool bracket = strchr(host, ':') != NULL;
    snprintf(self->target, sizeof self->target, "tcp://%s%s%s:%u", bracket ? "[" : "", host,
             bracket ? "]" : "", address->port);
    return channel_socket_set(self->socket, ZMQ_IPV6, family == AF_INET6) &&
           channel_socket_set(self->socket, ZMQ_CONNECT_TIMEOUT, CONNECT_TIMEOUT_MS) &&
           (family != AF_UNSPEC ||
            channel_socket_set(self->socket, ZMQ_RECONNECT_IVL_MAX, LAST_LOOKUP_RETRY_MS));
}

/* Not with ZMQ_IMMEDIATE, which would discard what had arrived but was unread when the connection
 * ended, such as the last word of a listener that then exits. */
static bool dial(channel_reconnector *self) {
    return UNINTERRUPTED(zmq_connect(self->socket, self->target));
}

wsync_status channel_reconnector_start(channel_reconnector *self, void *context, void *socket,
                                       const channel_address *address, bool may_wait,
                                       wsync_error *error) {
    if (address->is_tcp && address->port == 0) {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "port 0 is for listening; connect to the port that the listener reports");
    }
    self->context = context;
    self->socket = socket;
    self->is_tcp = address->is_tcp;
    snprintf(self->target, sizeof self->target, "ipc://%s", address->path);
    /* With no limit on the handshake, a listener that is only stopped never counts as rejecting. */
    bool done = channel_socket_set(socket, ZMQ_HANDSHAKE_IVL, 0) &&
                channel_socket_set(socket, ZMQ_RECONNECT_IVL, FIRST_RETRY_MS) &&
                channel_socket_set(socket, ZMQ_RECONNECT_IVL_MAX, LAST_RETRY_MS) &&
                (!address->is_tcp || aim_at_host(self, address, may_wait)) &&
                /* With a limit, ZeroMQ's thread would wait for an owner that is away. */
                channel_events_open(context, socket, WATCHED_EVENTS, 0, &self->events) &&
                dial(self);
    return done ? WSYNC_OK : channel_socket_failure(error, "connect");
}

static void stop_probing(channel_reconnector *self) {
    if (self->probe) {
        zmq_close(self->probe);
        self->probe = NULL;
    }
}

static bool start_probing(channel_reconnector *self) {
    int ipv6 = 0;
    size_t size = sizeof ipv6;
    self->probe = zmq_socket(self->context, ZMQ_STREAM);
    return self->probe && channel_socket_set(self->probe, ZMQ_LINGER, 0) &&
           channel_socket_set(self->probe, ZMQ_STREAM_NOTIFY, 0) &&
           zmq_getsockopt(self->socket, ZMQ_IPV6, &ipv6, &size) == 0 &&
           channel_socket_set(self->probe, ZMQ_IPV6, ipv6) &&
           UNINTERRUPTED(zmq_connect(self->probe, self->target));
}

/* A forwarded port with nothing behind it yet hangs up just as a listener with another key does.
 * But only a listener speaks first. The count then starts again, since it may have just come. */
static void probe(channel_reconnector *self) {
    if (!self->probe && !start_probing(self)) {
        stop_probing(self);
        return;
    }
    char frame = 0;
    if (UNINTERRUPTED(zmq_recv(self->probe, &frame, sizeof frame, ZMQ_DONTWAIT))) {
        stop_probing(self);
        self->is_vouched_for = true;
        self->rejections = 0;
    }
}

static void note_event(channel_reconnector *self, channel_event event) {
    switch (event.kind) {
    case ZMQ_EVENT_CONNECTED:
        self->inflow = (channel_inflow){.descriptor = event.value};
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
        self->is_vouched_for = false;
        stop_probing(self);
        break;
    case ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL:
        self->rejections += event.value == EPIPE || event.value == ECONNRESET;
        break;
    default:
        self->rejections = REJECTIONS_TO_BE_SURE;
        self->is_vouched_for = true;
        stop_probing(self);
    }
}

void channel_reconnector_watch(channel_reconnector *self) {
    for (channel_event event; channel_events_next(self->events, &event);) {
        note_event(self, event);
    }
    if (self->is_tcp && self->rejections > 0 && !self->is_vouched_for) {
        probe(self);
    }
}

/* After a protocol error, such as an oversized frame, ZeroMQ silently stops reconnecting. At any
 * other time this would do harm: an attempt with unsent messages outlives zmq_disconnect, so there
 * would be two connections, whose events cannot be told apart. */
bool channel_reconnector_revive(channel_reconnector *self) {
    if (self->lost_at == 0 || clock_now() - self->lost_at < REVIVE_AFTER) {
        return false;
    }
    TEMP_FAILURE_RETRY(zmq_disconnect(self->socket, self->target));
    self->lost_at = dial(self) ? 0 : clock_now();
    return true;
}

bool channel_reconnector_is_rejected(const channel_reconnector *self) {
    return self->rejections >= REJECTIONS_TO_BE_SURE && (self->is_vouched_for || !self->is_tcp);
}

void channel_reconnector_stop(channel_reconnector *self) {
    if (self->events) {
        channel_reconnector_watch(self);
        stop_probing(self);
        if (!self->connected) {
            (void)channel_socket_set(self->socket, ZMQ_LINGER, 0);
        }
        /* In this order: with no reader, the next event would block ZeroMQ's thread for ever. */
        zmq_socket_monitor(self->socket, NULL, 0);
        zmq_close(self->events);
    }
}

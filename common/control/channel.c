/* A channel's life: opening it, closing it, and saying why it does not connect. */
#include "common/control/channel.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/base/clock.h"
#include "common/base/identity.h"
#include "common/base/log.h"
#include "common/control/channel_parts.h"

enum {
    CURVE_FRAME_OVERHEAD = 64,
    MOST_THREADS = 8,
    /* A context takes two for each thread and three more. The rest is for the application's other
     * threads, which may open some meanwhile. */
    DESCRIPTORS_FOR_CONTEXT = 2 * MOST_THREADS + 16,
    MOST_SOCKETS = 16384, /* three for each line */
    KEEPALIVE_SECONDS = 5,
    SHORTEST_SILENCE_MS = 20000
};

/* Has the kernel end a connection over a cut link, so that the connector makes a new one. ZeroMQ's
 * own heartbeats would also end it during one large message. */
static bool limit_silence(void *socket, int64_t timeout) {
    int64_t limit = SMALLER(LARGER(timeout / MILLISECOND, SHORTEST_SILENCE_MS), INT32_MAX);
    return channel_socket_set(socket, ZMQ_TCP_KEEPALIVE, 1) &&
           channel_socket_set(socket, ZMQ_TCP_KEEPALIVE_IDLE, KEEPALIVE_SECONDS) &&
           channel_socket_set(socket, ZMQ_TCP_KEEPALIVE_INTVL, KEEPALIVE_SECONDS) &&
           channel_socket_set(socket, ZMQ_TCP_MAXRT, (int)limit);
}

/* Each connection is served, and encrypted, by one thread. */
static void *make_context(const channel *self) {
    void *context = zmq_ctx_new();
    cpu_set_t cores;
    if (context && self->moves_weights && !self->listens) {
        zmq_ctx_set(context, ZMQ_MAX_SOCKETS, MOST_SOCKETS);
    }
    if (context && self->moves_weights && self->address.is_tcp &&
        sched_getaffinity(0, sizeof cores, &cores) == 0) {
        zmq_ctx_set(context, ZMQ_IO_THREADS, SMALLER(MOST_THREADS, (CPU_COUNT(&cores) + 1) / 2));
    }
    return context;
}

/* Left to itself, ZeroMQ gives lines that are made together the same thread. */
static bool choose_thread(channel *self) {
    unsigned threads = (unsigned)zmq_ctx_get(self->context, ZMQ_IO_THREADS);
    uint64_t affinity = UINT64_C(1) << (++self->parent->dialed % threads);
    return zmq_setsockopt(self->socket, ZMQ_AFFINITY, &affinity, sizeof affinity) == 0;
}

static wsync_status make_socket(channel *self, const settings *values, wsync_error *error) {
    /* libzmq aborts the process if it cannot get the descriptors of a context's threads. */
    TRY(self->parent ? WSYNC_OK : descriptors_check(DESCRIPTORS_FOR_CONTEXT, error));
    self->context = self->parent ? self->parent->context : make_context(self);
    if (self->context) {
        self->socket = zmq_socket(self->context, self->listens ? ZMQ_ROUTER : ZMQ_DEALER);
    }
    void *socket = self->socket;
    uint64_t payload = self->listens ? CHANNEL_REQUEST_FRAME_BYTES : CHANNEL_MAX_MESSAGE_BYTES;
    int64_t largest = (int64_t)payload + CURVE_FRAME_OVERHEAD;
    size_t descriptor_size = sizeof self->descriptor;
    bool done = socket && channel_socket_set(socket, ZMQ_LINGER, CHANNEL_LINGER_MS) &&
                channel_socket_set(socket, ZMQ_SNDHWM, CHANNEL_QUEUED_MESSAGES) &&
                channel_socket_set(socket, ZMQ_RCVHWM, CHANNEL_QUEUED_MESSAGES) &&
                zmq_setsockopt(socket, ZMQ_MAXMSGSIZE, &largest, sizeof largest) == 0 &&
                zmq_getsockopt(socket, ZMQ_FD, &self->descriptor, &descriptor_size) == 0 &&
                (!self->parent || choose_thread(self)) &&
                (!self->address.is_tcp || limit_silence(socket, values->timeout));
    return done ? WSYNC_OK : channel_socket_failure(error, "make a socket");
}

static wsync_status listen_locally(channel *self, wsync_error *error) {
    int listening = -1;
    TRY(endpoint_lock_take(&self->claim, &self->address, &listening, error));
    TRY(channel_local_start(listening, self->endpoint, channel_largest_message(self), &self->local,
                            error));
    self->descriptor = channel_local_descriptor(self->local);
    return WSYNC_OK;
}

static wsync_status hand_to_zeromq(channel *self, int listening, wsync_error *error) {
    TRY(channel_handshakes_start(self->context, self->socket, listening, self->endpoint,
                                 &self->handshakes, error));
    /* Given a descriptor, ZeroMQ takes only the kind of socket from the address. */
    bool done = channel_socket_set(self->socket, ZMQ_ROUTER_MANDATORY, 1) &&
                channel_socket_set(self->socket, ZMQ_USE_FD, listening) &&
                UNINTERRUPTED(zmq_bind(self->socket, "tcp://127.0.0.1:1"));
    return done ? WSYNC_OK : channel_socket_failure(error, "listen");
}

static wsync_status listen_on_port(channel *self, const settings *values, wsync_error *error) {
    TRY(make_socket(self, values, error));
    if (values->curve) {
        TRY(channel_auth_listener(&self->guard, values->key_file, self->context, self->socket,
                                  error));
    }
    int listening = -1;
    TRY(endpoint_lock_take(&self->claim, &self->address, &listening, error));
    if (self->address.port == 0) {
        int before_port = (int)(strrchr(values->endpoint, ':') - values->endpoint);
        snprintf(self->endpoint, sizeof self->endpoint, "%.*s:%u", before_port, values->endpoint,
                 endpoint_lock_port(&self->claim));
    }
    wsync_status status = hand_to_zeromq(self, listening, error);
    if (status != WSYNC_OK) {
        close(listening);
    }
    return status;
}

static wsync_status start_connecting(channel *self, const settings *values, wsync_error *error) {
    TRY(make_socket(self, values, error));
    const channel *first = self->parent;
    bool needs_key = self->address.is_tcp && values->curve;
    if (needs_key && first && first->address.is_tcp) {
        TRY(channel_auth_line(&self->guard, &first->guard, first->socket, self->socket, error));
    } else if (needs_key) {
        TRY(channel_auth_connector(&self->guard, values->key_file, self->socket, error));
    }
    return channel_reconnector_start(&self->reconnector, self->context, self->socket,
                                     &self->address, first == NULL, error);
}

/* Threads inherit the signal mask, and the application's signals are not for ours. */
static wsync_status start(channel *self, const settings *values, wsync_error *error) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    wsync_status status = !self->listens         ? start_connecting(self, values, error)
                          : self->address.is_tcp ? listen_on_port(self, values, error)
                                                 : listen_locally(self, error);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return status;
}

static wsync_status open_channel(const settings *values, const char *scope, bool listens,
                                 channel *parent, channel **opened, wsync_error *error) {
    *opened = NULL;
    channel_address address;
    TRY(channel_address_parse(values->endpoint, scope, &address, error));
    channel *self = calloc(1, sizeof *self);
    if (!self) {
        return error_no_memory(error);
    }
    self->process = identity_of_process();
    self->listens = listens;
    self->moves_weights = strcmp(scope, "sync") == 0;
    self->parent = parent;
    self->address = address;
    snprintf(self->endpoint, sizeof self->endpoint, "%s", values->endpoint);
    zmq_msg_init(&self->received);
    zmq_msg_init(&self->bulk_frame);
    wsync_status status = start(self, values, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "cannot %s endpoint %s", listens ? "listen on" : "connect to",
                          values->endpoint);
        channel_close(self);
        return status;
    }
    if (address.is_tcp && !values->curve && !parent) {
        log_write(WSYNC_LOG_WARNING,
                  "security = none: anyone who can reach %s can read and forge its traffic",
                  self->endpoint);
    }
    *opened = self;
    return WSYNC_OK;
}

wsync_status channel_listen(const settings *values, const char *scope, channel **self,
                            wsync_error *error) {
    return open_channel(values, scope, true, NULL, self, error);
}

wsync_status channel_connect(const settings *values, const char *scope, channel **self,
                             wsync_error *error) {
    return open_channel(values, scope, false, NULL, self, error);
}

wsync_status channel_dial(channel *self, const settings *values, const char *endpoint,
                          channel_peer *line, wsync_error *error) {
    settings aimed = *values;
    snprintf(aimed.endpoint, sizeof aimed.endpoint, "%s", endpoint);
    channel *connector = NULL;
    TRY(open_channel(&aimed, "sync", false, self, &connector, error));
    wsync_status status = channel_lines_add(&self->lines, self->descriptor, connector, line, error);
    if (status != WSYNC_OK) {
        channel_close(connector);
    }
    return status;
}

void channel_hang_up(channel *self, channel_peer line) {
    channel_lines_remove(&self->lines, line);
}

void channel_close(channel *self) {
    /* A forked child has none of ZeroMQ's threads, and the files are still the parent's. */
    if (self && self->process == identity_of_process()) {
        channel_lines_destroy(&self->lines);
        zmq_msg_close(&self->received);
        zmq_msg_close(&self->bulk_frame);
        blob_destroy(&self->joined);
        channel_local_close(self->local);
        channel_handshakes_stop(self->handshakes);
        channel_reconnector_stop(&self->reconnector);
        if (self->socket) {
            zmq_close(self->socket);
        }
        if (self->context && !self->parent) {
            TEMP_FAILURE_RETRY(zmq_ctx_term(self->context));
        }
        channel_auth_finish(&self->guard);
        endpoint_lock_release(&self->claim);
    }
    free(self);
}

const char *channel_endpoint(const channel *self) {
    return self->endpoint;
}

int channel_descriptor(const channel *self) {
    return self->lines.count > 0 ? self->lines.descriptor : self->descriptor;
}

bool channel_is_connected(channel *self, channel_peer line) {
    channel_reconnector *reconnector = &channel_line_of(self, line)->reconnector;
    channel_reconnector_watch(reconnector);
    return reconnector->connected;
}

int64_t channel_line_progress(channel *self, channel_peer line, int64_t now) {
    channel_reconnector *reconnector = &channel_line_of(self, line)->reconnector;
    channel_reconnector_watch(reconnector);
    return reconnector->connected ? channel_inflow_progress(&reconnector->inflow, now) : 0;
}

void channel_warn_of_accept(const char *endpoint, int cause) {
    log_write(WSYNC_LOG_WARNING, "endpoint %s cannot accept a connection, which must wait: %s%s",
              endpoint, zmq_strerror(cause), descriptors_remedy(cause));
}

static bool belongs_to_another_user(const channel *self) {
    struct stat about;
    return self->heard_stranger ||
           (!self->address.is_tcp && !self->reconnector.connected &&
            stat(self->address.path, &about) == 0 && about.st_uid != geteuid());
}

wsync_status channel_check(channel *self, wsync_error *error) {
    if (self->listens) {
        return WSYNC_OK;
    }
    channel_reconnector_watch(&self->reconnector);
    if (belongs_to_another_user(self)) {
        return error_set(error, WSYNC_ERR_AUTH, "authentication failed: %s belongs to another user",
                         self->endpoint);
    }
    if (!channel_reconnector_is_rejected(&self->reconnector)) {
        return WSYNC_OK;
    }
    if (!self->address.is_tcp) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "what listens at %s is not weightsync",
                         self->endpoint);
    }
    if (self->guard.key_path[0] == '\0') {
        return error_set(error, WSYNC_ERR_AUTH,
                         "authentication failed: %s refuses security = none; both ends need the "
                         "same `security`",
                         self->endpoint);
    }
    return error_set(error, WSYNC_ERR_AUTH,
                     "authentication failed: %s does not accept the key %s; both ends need the "
                     "same key_file and `security`",
                     self->endpoint, self->guard.key_path);
}

wsync_status channel_check_line(channel *self, channel_peer line, wsync_error *error) {
    return channel_check(channel_line_of(self, line), error);
}

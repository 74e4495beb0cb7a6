#include "common/protocol/channel.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/base/clock.h"
#include "common/base/identity.h"
#include "common/base/log.h"
#include "common/protocol/channel_claim.h"
#include "common/protocol/channel_dialer.h"
#include "common/protocol/channel_guard.h"

enum {
    QUEUED_MESSAGES = 1024, /* for each peer, each way */
    LINGER_MS = 1000,
    HANDSHAKE_MS = 10000,
    CURVE_FRAME_OVERHEAD = 64,
    KEEPALIVE_SECONDS = 5,
    SHORTEST_SILENCE_MS = 20000,
    ROUTING_ID_BYTES = 5 /* as a ROUTER makes them: a zero, then a counter */
};

/* Set in every peer, so that none is 0. */
#define PEER_MARK (UINT64_C(1) << 32)

struct channel {
    uint64_t process;
    bool listens;
    char endpoint[SETTINGS_TEXT_BYTES + 8];
    channel_address address;
    void *context;
    void *socket;
    int descriptor;
    zmq_msg_t received;
    bool heard_stranger;
    channel_guard guard;
    channel_claim claim;   /* a listener's */
    channel_dialer dialer; /* a connector's */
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

static wsync_status make_socket(channel *self, const settings *values, wsync_error *error) {
    self->context = zmq_ctx_new();
    if (self->context) {
        self->socket = zmq_socket(self->context, self->listens ? ZMQ_ROUTER : ZMQ_DEALER);
    }
    void *socket = self->socket;
    int64_t largest = CHANNEL_MAX_MESSAGE_BYTES + CURVE_FRAME_OVERHEAD;
    size_t descriptor_size = sizeof self->descriptor;
    bool done = socket && channel_socket_set(socket, ZMQ_LINGER, LINGER_MS) &&
                channel_socket_set(socket, ZMQ_SNDHWM, QUEUED_MESSAGES) &&
                channel_socket_set(socket, ZMQ_RCVHWM, QUEUED_MESSAGES) &&
                zmq_setsockopt(socket, ZMQ_MAXMSGSIZE, &largest, sizeof largest) == 0 &&
                zmq_getsockopt(socket, ZMQ_FD, &self->descriptor, &descriptor_size) == 0 &&
                (!self->address.is_tcp || limit_silence(socket, values->timeout));
    return done ? WSYNC_OK : channel_socket_failure(error, "make a socket");
}

static wsync_status start_listening(channel *self, const settings *values, wsync_error *error) {
    if (!self->address.is_tcp) {
        TRY(channel_guard_local_listener(self->socket, error));
    } else if (values->curve) {
        TRY(channel_guard_listener(&self->guard, values->key_file, self->context, self->socket,
                                   error));
    }
    int listening = -1;
    TRY(channel_claim_take(&self->claim, &self->address, &listening, error));
    /* Given a descriptor, ZeroMQ takes only the kind of socket from the address. */
    const char *kind = self->address.is_tcp ? "tcp://127.0.0.1:1" : "ipc://weightsync";
    if (!channel_socket_set(self->socket, ZMQ_ROUTER_MANDATORY, 1) ||
        !channel_socket_set(self->socket, ZMQ_HANDSHAKE_IVL, HANDSHAKE_MS) ||
        !channel_socket_set(self->socket, ZMQ_USE_FD, listening) ||
        !UNINTERRUPTED(zmq_bind(self->socket, kind))) {
        wsync_status status = channel_socket_failure(error, "listen");
        close(listening);
        return status;
    }
    if (self->address.is_tcp && self->address.port == 0) {
        int before_port = (int)(strrchr(values->endpoint, ':') - values->endpoint);
        snprintf(self->endpoint, sizeof self->endpoint, "%.*s:%u", before_port, values->endpoint,
                 channel_claim_port(&self->claim));
    }
    return WSYNC_OK;
}

static wsync_status start_connecting(channel *self, const settings *values, wsync_error *error) {
    if (self->address.is_tcp && values->curve) {
        TRY(channel_guard_connector(&self->guard, values->key_file, self->socket, error));
    }
    return channel_dialer_start(&self->dialer, self->context, self->socket, &self->address, error);
}

/* Threads inherit the signal mask, and the application's signals are not for ours. */
static wsync_status start(channel *self, const settings *values, wsync_error *error) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    wsync_status status = make_socket(self, values, error);
    if (status == WSYNC_OK) {
        status = self->listens ? start_listening(self, values, error)
                               : start_connecting(self, values, error);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return status;
}

static wsync_status open_channel(const settings *values, const char *scope, bool listens,
                                 channel **opened, wsync_error *error) {
    *opened = NULL;
    channel_address address;
    TRY(channel_address_parse(values->endpoint, scope, &address, error));
    channel *self = calloc(1, sizeof *self);
    if (!self) {
        return error_no_memory(error);
    }
    self->process = identity_of_process();
    self->listens = listens;
    self->address = address;
    snprintf(self->endpoint, sizeof self->endpoint, "%s", values->endpoint);
    zmq_msg_init(&self->received);
    wsync_status status = start(self, values, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "cannot %s endpoint %s", listens ? "listen on" : "connect to",
                          values->endpoint);
        channel_close(self);
        return status;
    }
    if (address.is_tcp && !values->curve) {
        log_write(WSYNC_LOG_WARNING,
                  "security = none: anyone who can reach %s can read and forge its traffic",
                  self->endpoint);
    }
    *opened = self;
    return WSYNC_OK;
}

wsync_status channel_listen(const settings *values, const char *scope, channel **self,
                            wsync_error *error) {
    return open_channel(values, scope, true, self, error);
}

wsync_status channel_connect(const settings *values, const char *scope, channel **self,
                             wsync_error *error) {
    return open_channel(values, scope, false, self, error);
}

void channel_close(channel *self) {
    /* A forked child has none of ZeroMQ's threads, and the files are still the parent's. */
    if (self && self->process == identity_of_process()) {
        zmq_msg_close(&self->received);
        channel_dialer_stop(&self->dialer);
        if (self->socket) {
            zmq_close(self->socket);
        }
        if (self->context) {
            TEMP_FAILURE_RETRY(zmq_ctx_term(self->context));
        }
        channel_guard_finish(&self->guard);
        channel_claim_release(&self->claim);
    }
    free(self);
}

const char *channel_endpoint(const channel *self) {
    return self->endpoint;
}

int channel_descriptor(const channel *self) {
    return self->descriptor;
}

/* A send that must not block may answer from news of the socket's peers that is a millisecond old.
 */
static void catch_up(channel *self) {
    int events = 0;
    size_t size = sizeof events;
    TEMP_FAILURE_RETRY(zmq_getsockopt(self->socket, ZMQ_EVENTS, &events, &size));
}

static channel_result send_as_listener(channel *self, channel_peer peer, zmq_msg_t *frame) {
    uint8_t id[ROUTING_ID_BYTES] = {0};
    uint32_t counter = (uint32_t)peer;
    memcpy(id + 1, &counter, sizeof counter);
    if (peer != (PEER_MARK | counter)) {
        return CHANNEL_UNREACHABLE;
    }
    for (bool fresh = false;
         !UNINTERRUPTED(zmq_send(self->socket, id, sizeof id, ZMQ_SNDMORE | ZMQ_DONTWAIT));
         fresh = true) {
        if (fresh || errno != EAGAIN) {
            return errno == EAGAIN ? CHANNEL_FULL : CHANNEL_UNREACHABLE;
        }
        catch_up(self);
    }
    return UNINTERRUPTED(zmq_msg_send(frame, self->socket, ZMQ_DONTWAIT)) ? CHANNEL_SENT
                                                                          : CHANNEL_UNREACHABLE;
}

static channel_result send_as_connector(channel *self, zmq_msg_t *frame) {
    channel_dialer_watch(&self->dialer);
    if (!self->dialer.connected) {
        return CHANNEL_UNREACHABLE;
    }
    if (UNINTERRUPTED(zmq_msg_send(frame, self->socket, ZMQ_DONTWAIT))) {
        return CHANNEL_SENT;
    }
    catch_up(self);
    return UNINTERRUPTED(zmq_msg_send(frame, self->socket, ZMQ_DONTWAIT)) ? CHANNEL_SENT
                                                                          : CHANNEL_FULL;
}

channel_result channel_send(channel *self, channel_peer peer, span message) {
    zmq_msg_t frame;
    if (message.size > CHANNEL_MAX_MESSAGE_BYTES || zmq_msg_init_size(&frame, message.size) != 0) {
        log_write(WSYNC_LOG_ERROR, "a message of %zu bytes is too large to send", message.size);
        return CHANNEL_FULL;
    }
    if (message.size > 0) {
        memcpy(zmq_msg_data(&frame), message.data, message.size);
    }
    channel_result result =
        self->listens ? send_as_listener(self, peer, &frame) : send_as_connector(self, &frame);
    zmq_msg_close(&frame);
    return result;
}

static bool receive_frame(channel *self, zmq_msg_t *frame) {
    return UNINTERRUPTED(zmq_msg_recv(frame, self->socket, ZMQ_DONTWAIT));
}

/* 0 for a peer that chose its own id, which would not tell one connection from the next. */
static channel_peer peer_of(zmq_msg_t *id) {
    const uint8_t *bytes = zmq_msg_data(id);
    uint32_t counter = 0;
    if (zmq_msg_size(id) != ROUTING_ID_BYTES || bytes[0] != 0) {
        return 0;
    }
    memcpy(&counter, bytes + 1, sizeof counter);
    return PEER_MARK | counter;
}

/* A message is its first frame. ZeroMQ has all the others already, and they are dropped. */
static void drop_extra_frames(channel *self) {
    zmq_msg_t extra;
    zmq_msg_init(&extra);
    for (bool more = zmq_msg_more(&self->received); more;) {
        more = receive_frame(self, &extra) && zmq_msg_more(&extra);
    }
    zmq_msg_close(&extra);
}

static bool receive_as_listener(channel *self, channel_peer *peer) {
    while (receive_frame(self, &self->received)) {
        *peer = peer_of(&self->received);
        if (zmq_msg_more(&self->received) && receive_frame(self, &self->received)) {
            drop_extra_frames(self);
            if (*peer != 0) {
                return true;
            }
        }
    }
    return false;
}

static bool receive_as_connector(channel *self) {
    do {
        while (receive_frame(self, &self->received)) {
            drop_extra_frames(self);
            self->heard_stranger =
                !self->address.is_tcp && !channel_guard_is_own_user(&self->received);
            if (!self->heard_stranger) {
                return true;
            }
        }
        channel_dialer_watch(&self->dialer);
    } while (channel_dialer_revive(&self->dialer));
    return false;
}

bool channel_receive(channel *self, channel_peer *peer, span *message) {
    *peer = 0;
    if (!(self->listens ? receive_as_listener(self, peer) : receive_as_connector(self))) {
        return false;
    }
    *message = (span){zmq_msg_data(&self->received), zmq_msg_size(&self->received)};
    return true;
}

static bool belongs_to_another_user(const channel *self) {
    struct stat about;
    return self->heard_stranger ||
           (!self->address.is_tcp && !self->dialer.connected &&
            stat(self->address.path, &about) == 0 && about.st_uid != geteuid());
}

wsync_status channel_check(channel *self, wsync_error *error) {
    if (self->listens) {
        return WSYNC_OK;
    }
    channel_dialer_watch(&self->dialer);
    if (belongs_to_another_user(self)) {
        return error_set(error, WSYNC_ERR_AUTH, "authentication failed: %s belongs to another user",
                         self->endpoint);
    }
    if (!channel_dialer_is_rejected(&self->dialer)) {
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

#include "common/control/channel.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/identity.h"
#include "common/base/log.h"
#include "common/control/connector.h"
#include "common/control/endpoint_lock.h"
#include "common/control/local_listener.h"
#include "common/control/tcp_listener.h"

struct channel {
    uint64_t process;
    char endpoint[SETTINGS_TEXT_BYTES + 8];
    /* Exactly one of these three is set. */
    local_listener *local;
    tcp_listener *tcp;
    connector *connector;
    endpoint_lock lock;       /* a listener's */
    channel_peer last_sender; /* a connector's */
};

struct channel_bulk_frame {
    zmq_msg_t frame;
};

typedef enum channel_role {
    CONNECTS,
    LISTENS,
    LISTENS_LATER
} channel_role;

static wsync_status listen_on_port(channel *self, const char *endpoint,
                                   const channel_address *address, wsync_error *error) {
    int listening = -1;
    TRY(endpoint_lock_take(&self->lock, address, &listening, error));
    int before_port = (int)(strrchr(endpoint, ':') - endpoint);
    snprintf(self->endpoint, sizeof self->endpoint, "%.*s:%u", before_port, endpoint,
             endpoint_lock_port(&self->lock));
    return tcp_listener_start(self->tcp, listening, self->endpoint, error);
}

static wsync_status start_listener(channel *self, const settings *values,
                                   const channel_address *address, bool is_sync, channel_role role,
                                   wsync_error *error) {
    uint64_t largest = is_sync ? CHANNEL_MAX_REQUEST_BYTES : CHANNEL_MAX_MESSAGE_BYTES;
    if (address->is_tcp) {
        TRY(tcp_listener_create(values, is_sync, largest, &self->tcp, error));
        return role == LISTENS ? listen_on_port(self, values->endpoint, address, error) : WSYNC_OK;
    }
    int listening = -1;
    TRY(endpoint_lock_take(&self->lock, address, &listening, error));
    return local_listener_start(listening, self->endpoint, largest, &self->local, error);
}

static wsync_status open_channel(const settings *values, const char *scope, channel_role role,
                                 channel **opened, wsync_error *error) {
    *opened = NULL;
    bool listens = role != CONNECTS;
    channel_address address;
    TRY(channel_address_parse(values->endpoint, scope, &address, error));
    channel *self = calloc(1, sizeof *self);
    if (!self) {
        return error_no_memory(error);
    }
    self->process = identity_of_process();
    snprintf(self->endpoint, sizeof self->endpoint, "%s", values->endpoint);
    bool is_sync = strcmp(scope, "sync") == 0;
    /* The threads that start here inherit the mask, and must not take the application's signals. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    wsync_status status = listens
                              ? start_listener(self, values, &address, is_sync, role, error)
                              : connector_open(values, &address, is_sync, &self->connector, error);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (status != WSYNC_OK) {
        error_add_context(error, "cannot %s endpoint %s", listens ? "listen on" : "connect to",
                          values->endpoint);
        channel_close(self);
        return status;
    }
    if (address.is_tcp && values->security == SECURITY_NONE) {
        log_write(WSYNC_LOG_WARNING,
                  "security = none: anyone who can reach %s can read and forge its traffic",
                  self->endpoint);
    }
    *opened = self;
    return WSYNC_OK;
}

wsync_status channel_listen(const settings *values, const char *scope, channel **self,
                            wsync_error *error) {
    return open_channel(values, scope, LISTENS, self, error);
}

wsync_status channel_listen_later(const settings *values, const char *scope, channel **self,
                                  wsync_error *error) {
    return open_channel(values, scope, LISTENS_LATER, self, error);
}

wsync_status channel_start_listening(channel *self, const char *endpoint, wsync_error *error) {
    channel_address address;
    TRY(channel_address_parse(endpoint, "sync", &address, error));
    wsync_status status = listen_on_port(self, endpoint, &address, error);
    if (status != WSYNC_OK) {
        endpoint_lock_release(&self->lock);
        error_add_context(error, "cannot listen on endpoint %s", endpoint);
    }
    return status;
}

bool channel_is_listening(const channel *self) {
    return self->lock.held;
}

wsync_status channel_connect(const settings *values, const char *scope, channel **self,
                             wsync_error *error) {
    return open_channel(values, scope, CONNECTS, self, error);
}

wsync_status channel_add_socket(channel *self, const settings *values, const char *endpoint,
                                channel_peer *socket, wsync_error *error) {
    channel_address address;
    TRY(channel_address_parse(endpoint, "sync", &address, error));
    settings own = *values;
    snprintf(own.endpoint, sizeof own.endpoint, "%s", endpoint);
    wsync_status status = connector_add(self->connector, &own, &address, socket, error);
    if (status != WSYNC_OK) {
        error_add_context(error, "cannot connect to endpoint %s", endpoint);
    }
    return status;
}

void channel_remove_socket(channel *self, channel_peer socket) {
    connector_remove(self->connector, socket);
}

void channel_close(channel *self) {
    /* A forked child has none of ZeroMQ's threads, and the files are still the parent's. */
    if (self && self->process == identity_of_process()) {
        local_listener_close(self->local);
        tcp_listener_close(self->tcp);
        connector_close(self->connector);
        endpoint_lock_release(&self->lock);
    }
    free(self);
}

const char *channel_endpoint(const channel *self) {
    return self->endpoint;
}

int channel_descriptor(const channel *self) {
    return self->local ? local_listener_descriptor(self->local)
           : self->tcp ? tcp_listener_descriptor(self->tcp)
                       : connector_descriptor(self->connector);
}

static channel_result send_as_listener(channel *self, channel_peer peer, span message,
                                       const channel_bulk *bulk) {
    return self->local ? local_listener_send(self->local, peer, message, bulk)
                       : tcp_listener_send(self->tcp, peer, message, bulk);
}

channel_result channel_send(channel *self, channel_peer peer, span message) {
    if (message.size > CHANNEL_MAX_MESSAGE_BYTES) {
        log_write(WSYNC_LOG_ERROR, "a message of %zu bytes is too large to send", message.size);
        return CHANNEL_FULL;
    }
    if (!self->connector) {
        return send_as_listener(self, peer, message, NULL);
    }
    connector_socket *socket = connector_use(self->connector, peer);
    return socket ? connector_socket_send(socket, message) : CHANNEL_UNREACHABLE;
}

channel_result channel_send_bulk(channel *self, channel_peer peer, span message,
                                 channel_bulk load) {
    return send_as_listener(self, peer, message, &load);
}

bool channel_receive(channel *self, channel_peer *peer, span *message) {
    *peer = 0;
    bool received = self->local ? local_listener_receive(self->local, peer, message)
                    : self->tcp ? tcp_listener_receive(self->tcp, peer, message)
                                : connector_receive(self->connector, peer, message);
    self->last_sender = *peer;
    return received;
}

bool channel_has_unread(channel *self, channel_peer peer) {
    if (!self->connector) {
        return self->local ? local_listener_has_unread(self->local)
                           : tcp_listener_has_unread(self->tcp);
    }
    connector_socket *socket = connector_use(self->connector, peer);
    return socket && connector_socket_has_unread(socket);
}

bool channel_is_connected(channel *self, channel_peer socket) {
    return connector_socket_is_connected(connector_use(self->connector, socket));
}

int64_t channel_socket_progress(channel *self, channel_peer socket, int64_t now) {
    return connector_socket_progress(connector_use(self->connector, socket), now);
}

wsync_status channel_check_socket(channel *self, channel_peer socket, wsync_error *error) {
    return connector_socket_check(connector_use(self->connector, socket), error);
}

wsync_status channel_check(channel *self, wsync_error *error) {
    return self->connector ? channel_check_socket(self, 0, error) : WSYNC_OK;
}

channel_bulk_frame *channel_take_bulk_frame(channel *self) {
    channel_bulk_frame *taken = malloc(sizeof *taken);
    if (taken) {
        zmq_msg_init(&taken->frame);
        connector_socket_take_bulk_frame(connector_use(self->connector, self->last_sender),
                                         &taken->frame);
    }
    return taken;
}

span channel_bulk_frame_bytes(channel_bulk_frame *self) {
    return zeromq_bytes(&self->frame);
}

void channel_bulk_frame_destroy(channel_bulk_frame *self) {
    if (self) {
        zmq_msg_close(&self->frame);
    }
    free(self);
}

#include "common/control/tcp_listener.h"

#include <stdlib.h>

#include "common/control/auth.h"
#include "common/control/handshake_limit.h"

enum {
    ROUTING_ID_BYTES = 5 /* as a ROUTER makes them: a zero, then a counter */
};

/* Set in every peer, so that none is 0. */
#define PEER_MARK (UINT64_C(1) << 32)

struct tcp_listener {
    void *context;
    void *socket;
    int descriptor;
    uint64_t largest_message;
    auth auth;
    handshake_limit *handshakes;
    zmq_msg_t received; /* the last frame */
    blob joined;        /* the last message, if it had several frames */
};

wsync_status tcp_listener_create(const settings *values, bool moves_bulk, uint64_t largest_message,
                                 tcp_listener **made, wsync_error *error) {
    tcp_listener *self = *made = calloc(1, sizeof *self);
    if (!self) {
        return error_no_memory(error);
    }
    self->largest_message = largest_message;
    zmq_msg_init(&self->received);
    TRY(zeromq_context_create(moves_bulk, &self->context, error));
    TRY(zeromq_socket_create(self->context, ZMQ_ROUTER, CHANNEL_REQUEST_FRAME_BYTES,
                             values->timeout, &self->socket, &self->descriptor, error));
    return values->security != SECURITY_NONE
               ? auth_start_listener(&self->auth, values->key_file, self->context, self->socket,
                                     error)
               : WSYNC_OK;
}

wsync_status tcp_listener_start(tcp_listener *self, int listening, const char *endpoint,
                                wsync_error *error) {
    wsync_status status = handshake_limit_start(self->context, self->socket, listening, endpoint,
                                                &self->handshakes, error);
    /* Given a descriptor, ZeroMQ takes only the kind of socket from the address. */
    if (status == WSYNC_OK && !(zeromq_set(self->socket, ZMQ_ROUTER_MANDATORY, 1) &&
                                zeromq_set(self->socket, ZMQ_USE_FD, listening) &&
                                UNINTERRUPTED(zmq_bind(self->socket, "tcp://127.0.0.1:1")))) {
        status = zeromq_failure(error, "listen");
    }
    if (status != WSYNC_OK) {
        close(listening);
    }
    return status;
}

void tcp_listener_close(tcp_listener *self) {
    if (!self) {
        return;
    }
    zmq_msg_close(&self->received);
    blob_destroy(&self->joined);
    handshake_limit_stop(self->handshakes);
    if (self->socket) {
        zmq_close(self->socket);
    }
    if (self->context) {
        TEMP_FAILURE_RETRY(zmq_ctx_term(self->context));
    }
    auth_finish(&self->auth);
    free(self);
}

static channel_result send_frames(tcp_listener *self, channel_peer peer, zmq_msg_t *frame,
                                  zmq_msg_t *bulk_frame) {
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
        zeromq_refresh(self->socket);
    }
    bool sent =
        UNINTERRUPTED(
            zmq_msg_send(frame, self->socket, ZMQ_DONTWAIT | (bulk_frame ? ZMQ_SNDMORE : 0))) &&
        (!bulk_frame || UNINTERRUPTED(zmq_msg_send(bulk_frame, self->socket, ZMQ_DONTWAIT)));
    return sent ? CHANNEL_SENT : CHANNEL_UNREACHABLE;
}

static bool make_frame(zmq_msg_t *frame, span bytes) {
    if (zmq_msg_init_size(frame, bytes.size) != 0) {
        return false;
    }
    if (bytes.size > 0) {
        memcpy(zmq_msg_data(frame), bytes.data, bytes.size);
    }
    return true;
}

channel_result tcp_listener_send(tcp_listener *self, channel_peer peer, span message,
                                 const channel_bulk *bulk) {
    zmq_msg_t bulk_frame;
    if (bulk &&
        zmq_msg_init_data(&bulk_frame, bulk->data, bulk->size, bulk->release, bulk->context) != 0) {
        bulk->release(bulk->data, bulk->context);
        return CHANNEL_FULL;
    }
    zmq_msg_t frame;
    channel_result result = CHANNEL_FULL;
    if (make_frame(&frame, message)) {
        result = send_frames(self, peer, &frame, bulk ? &bulk_frame : NULL);
        zmq_msg_close(&frame);
    }
    if (bulk) {
        zmq_msg_close(&bulk_frame);
    }
    return result;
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

/* Reads the rest of a message. False if it is too large to keep. */
static bool join_frames(tcp_listener *self) {
    blob_destroy(&self->joined);
    bool fits = true;
    do {
        size_t size = zmq_msg_size(&self->received);
        fits = fits && self->joined.size + size <= self->largest_message &&
               blob_append(&self->joined, zmq_msg_data(&self->received), size);
    } while (zmq_msg_more(&self->received) && zeromq_receive(self->socket, &self->received));
    return fits;
}

bool tcp_listener_receive(tcp_listener *self, channel_peer *peer, span *message) {
    while (zeromq_receive(self->socket, &self->received)) {
        *peer = peer_of(&self->received);
        if (zmq_msg_more(&self->received) && zeromq_receive(self->socket, &self->received)) {
            handshake_limit_note_message(self->handshakes, zmq_msg_get(&self->received, ZMQ_SRCFD),
                                         *peer);
            bool is_whole = !zmq_msg_more(&self->received);
            if ((is_whole || join_frames(self)) && *peer != 0) {
                *message = is_whole ? zeromq_bytes(&self->received) : blob_span(&self->joined);
                return true;
            }
        }
    }
    return false;
}

bool tcp_listener_has_unread(tcp_listener *self) {
    return zeromq_refresh(self->socket);
}

int tcp_listener_descriptor(const tcp_listener *self) {
    return self->descriptor;
}

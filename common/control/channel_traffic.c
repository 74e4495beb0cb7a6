/* Sending and receiving on a channel that is open. */
#include <stdlib.h>

#include "common/base/log.h"
#include "common/control/channel_parts.h"

enum {
    ROUTING_ID_BYTES = 5 /* as a ROUTER makes them: a zero, then a counter */
};

/* Set in every peer, so that none is 0. */
#define PEER_MARK (UINT64_C(1) << 32)

/* A send that must not block may go by news of the socket's peers that is a millisecond old. Gives
 * the socket's ZMQ_EVENTS. */
static int catch_up(channel *self) {
    int events = 0;
    size_t size = sizeof events;
    TEMP_FAILURE_RETRY(zmq_getsockopt(self->socket, ZMQ_EVENTS, &events, &size));
    return events;
}

static channel_result send_as_listener(channel *self, channel_peer peer, zmq_msg_t *frame,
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
        catch_up(self);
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

static bool send_request_frame(channel *self, span bytes, bool is_last) {
    return UNINTERRUPTED(
        zmq_send(self->socket, bytes.data, bytes.size, ZMQ_DONTWAIT | (is_last ? 0 : ZMQ_SNDMORE)));
}

static channel_result send_as_connector(channel *self, span message) {
    if (!self) {
        return CHANNEL_UNREACHABLE;
    }
    channel_reconnector_watch(&self->reconnector);
    if (!self->reconnector.connected) {
        return CHANNEL_UNREACHABLE;
    }
    /* ZeroMQ's queue counts messages, so it takes all the frames or none. */
    for (bool is_last = false; !is_last;) {
        span frame = {message.data, SMALLER(message.size, (size_t)CHANNEL_REQUEST_FRAME_BYTES)};
        is_last = frame.size == message.size;
        if (!send_request_frame(self, frame, is_last)) {
            catch_up(self);
            if (!send_request_frame(self, frame, is_last)) {
                return CHANNEL_FULL;
            }
        }
        message = is_last ? message : (span){frame.data + frame.size, message.size - frame.size};
    }
    return CHANNEL_SENT;
}

static channel_result send_over_port(channel *self, channel_peer peer, span message,
                                     zmq_msg_t *bulk_frame) {
    zmq_msg_t frame;
    if (!make_frame(&frame, message)) {
        return CHANNEL_FULL;
    }
    channel_result result = send_as_listener(self, peer, &frame, bulk_frame);
    zmq_msg_close(&frame);
    return result;
}

channel_result channel_send(channel *self, channel_peer peer, span message) {
    if (message.size > CHANNEL_MAX_MESSAGE_BYTES) {
        log_write(WSYNC_LOG_ERROR, "a message of %zu bytes is too large to send", message.size);
        return CHANNEL_FULL;
    }
    return self->local     ? channel_local_send(self->local, peer, message, NULL)
           : self->listens ? send_over_port(self, peer, message, NULL)
                           : send_as_connector(channel_line_of(self, peer), message);
}

channel_result channel_send_loaded(channel *self, channel_peer peer, span message,
                                   channel_load load) {
    if (self->local) {
        return channel_local_send(self->local, peer, message, &load);
    }
    zmq_msg_t bulk_frame;
    if (zmq_msg_init_data(&bulk_frame, load.data, load.size, load.release, load.context) != 0) {
        load.release(load.data, load.context);
        return CHANNEL_FULL;
    }
    channel_result result = send_over_port(self, peer, message, &bulk_frame);
    zmq_msg_close(&bulk_frame);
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

/* A message is its first frame, and its bulk frame the second. ZeroMQ has any others already, and
 * they are dropped. */
static void take_extra_frames(channel *self) {
    zmq_msg_t extra;
    zmq_msg_init(&extra);
    zmq_msg_move(&self->bulk_frame, &extra);
    bool more = zmq_msg_more(&self->received) && receive_frame(self, &self->bulk_frame) &&
                zmq_msg_more(&self->bulk_frame);
    while (more) {
        more = receive_frame(self, &extra) && zmq_msg_more(&extra);
    }
    zmq_msg_close(&extra);
}

/* Reads the rest of a message. False if it is too large to keep. */
static bool join_frames(channel *self) {
    blob_destroy(&self->joined);
    bool fits = true;
    do {
        size_t size = zmq_msg_size(&self->received);
        fits = fits && self->joined.size + size <= channel_largest_message(self) &&
               blob_append(&self->joined, zmq_msg_data(&self->received), size);
    } while (zmq_msg_more(&self->received) && receive_frame(self, &self->received));
    return fits;
}

static span frame_bytes(zmq_msg_t *frame) {
    return (span){zmq_msg_data(frame), zmq_msg_size(frame)};
}

static bool receive_as_listener(channel *self, channel_peer *peer, span *message) {
    if (self->local) {
        bool heard = channel_local_receive(self->local, peer, &self->joined);
        *message = blob_span(&self->joined);
        return heard;
    }
    while (receive_frame(self, &self->received)) {
        *peer = peer_of(&self->received);
        if (zmq_msg_more(&self->received) && receive_frame(self, &self->received)) {
            channel_handshakes_pass(self->handshakes, zmq_msg_get(&self->received, ZMQ_SRCFD),
                                    *peer);
            bool is_whole = !zmq_msg_more(&self->received);
            if ((is_whole || join_frames(self)) && *peer != 0) {
                *message = is_whole ? frame_bytes(&self->received) : blob_span(&self->joined);
                return true;
            }
        }
    }
    return false;
}

static bool receive_as_connector(channel *self) {
    do {
        while (receive_frame(self, &self->received)) {
            take_extra_frames(self);
            channel_inflow_count(&self->reconnector.inflow,
                                 zmq_msg_size(&self->received) + zmq_msg_size(&self->bulk_frame));
            self->heard_stranger =
                !self->address.is_tcp && !channel_auth_is_own_user(&self->received);
            if (!self->heard_stranger) {
                return true;
            }
        }
        channel_reconnector_watch(&self->reconnector);
    } while (channel_reconnector_revive(&self->reconnector));
    return false;
}

bool channel_receive(channel *self, channel_peer *peer, span *message) {
    *peer = 0;
    if (self->listens) {
        return receive_as_listener(self, peer, message);
    }
    if (!receive_as_connector(self)) {
        bool heard = channel_lines_receive(&self->lines, peer, message);
        self->last_heard = heard ? channel_line_of(self, *peer) : self;
        return heard;
    }
    self->last_heard = self;
    *message = frame_bytes(&self->received);
    return true;
}

bool channel_has_unread(channel *self, channel_peer peer) {
    if (self->local) {
        return channel_local_has_unread(self->local);
    }
    channel *reader = self->listens ? self : channel_line_of(self, peer);
    return reader && (catch_up(reader) & ZMQ_POLLIN) != 0;
}

channel_bulk_frame *channel_take_bulk_frame(channel *self) {
    channel_bulk_frame *taken = malloc(sizeof *taken);
    if (taken) {
        zmq_msg_init(&taken->frame);
        zmq_msg_move(&taken->frame, &self->last_heard->bulk_frame);
    }
    return taken;
}

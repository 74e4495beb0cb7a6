/* What channel.c and channel_traffic.c share. */
#ifndef COMMON_CONTROL_CHANNEL_PARTS_H
#define COMMON_CONTROL_CHANNEL_PARTS_H

#include "common/control/channel_auth.h"
#include "common/control/channel_endpoint_lock.h"
#include "common/control/channel_handshakes.h"
#include "common/control/channel_lines.h"
#include "common/control/channel_local.h"
#include "common/control/channel_reconnector.h"

struct channel {
    uint64_t process;
    bool listens;
    bool moves_weights;
    channel *parent; /* whose line this is, and whose context it uses; or NULL */
    char endpoint[SETTINGS_TEXT_BYTES + 8];
    channel_address address;
    void *context;
    void *socket;
    int descriptor;
    zmq_msg_t received;
    zmq_msg_t bulk_frame;
    channel *last_heard; /* itself or a line */
    bool heard_stranger;
    channel_auth guard;
    endpoint_lock claim;  /* a listener's, like the next three */
    channel_local *local; /* in place of ZeroMQ, on a local endpoint */
    channel_handshakes *handshakes;
    blob joined;                     /* the frames of the message last received */
    channel_reconnector reconnector; /* a connector's, like the rest */
    channel_lines lines;
    unsigned dialed;
};

static inline uint64_t channel_largest_message(const channel *self) {
    return self->listens && self->moves_weights ? CHANNEL_MAX_REQUEST_BYTES
                                                : CHANNEL_MAX_MESSAGE_BYTES;
}

static inline channel *channel_line_of(channel *self, channel_peer line) {
    return line == 0 ? self : channel_lines_use(&self->lines, line);
}

#endif

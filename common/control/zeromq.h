/* ZeroMQ's calls as channels need them. A signal never makes one fail, and those that give false
 * set errno. */
#ifndef COMMON_CONTROL_ZEROMQ_H
#define COMMON_CONTROL_ZEROMQ_H

#include <errno.h>
#include <unistd.h>
#include <zmq.h>

#include "common/control/channel_types.h"

#define UNINTERRUPTED(call) (TEMP_FAILURE_RETRY(call) >= 0)

#define zeromq_failure(error, action)                                                              \
    error_set(error, WSYNC_ERR_RESOURCE, "ZeroMQ cannot %s: %s%s", action, zmq_strerror(errno),    \
              error_remedy(errno))

/* Each connection is served and encrypted by one thread, so a context that `moves_bulk` gets
 * several. */
WSYNC_MUST_USE wsync_status zeromq_context_create(bool moves_bulk, void **context,
                                                  wsync_error *error);

/* `tcp_timeout` is the `timeout` setting, or 0 for a local socket. *socket may be set on failure
 * too. */
WSYNC_MUST_USE wsync_status zeromq_socket_create(void *context, int type, uint64_t largest_frame,
                                                 int64_t tcp_timeout, void **socket,
                                                 int *descriptor, wsync_error *error);

static inline bool zeromq_set(void *socket, int option, int value) {
    return zmq_setsockopt(socket, option, &value, sizeof value) == 0;
}

static inline bool zeromq_receive(void *socket, zmq_msg_t *frame) {
    return UNINTERRUPTED(zmq_msg_recv(frame, socket, ZMQ_DONTWAIT));
}

static inline span zeromq_bytes(zmq_msg_t *frame) {
    return (span){zmq_msg_data(frame), zmq_msg_size(frame)};
}

/* Updates the socket's view of its queues, and gives whether a message waits. A send that does not
 * block may otherwise fail on a view that is a millisecond old. */
bool zeromq_refresh(void *socket);

/* What ZeroMQ reports of a socket's connections. */
typedef struct zeromq_event {
    uint16_t kind; /* a ZMQ_EVENT_ */
    int value;     /* a descriptor or an errno, by its kind */
} zeromq_event;

/* After a failure too, the caller ends the socket's monitor and then closes *events. Once about
 * `most` events are unread, ZeroMQ's thread waits; 0 is no limit. */
bool zeromq_events_open(void *context, void *socket, int kinds, int most, void **events);
bool zeromq_events_next(void *events, zeromq_event *event);

#endif

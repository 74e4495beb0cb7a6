/* ZeroMQ's calls as the channel's files need them: a signal never makes one fail. */
#ifndef COMMON_CONTROL_CHANNEL_SOCKET_H
#define COMMON_CONTROL_CHANNEL_SOCKET_H

#include <errno.h>
#include <unistd.h>
#include <zmq.h>

#include "common/base/descriptors.h"

#define channel_socket_failure(error, action)                                                      \
    error_set(error, WSYNC_ERR_RESOURCE, "ZeroMQ cannot %s: %s%s", action, zmq_strerror(errno),    \
              descriptors_remedy(errno))

struct channel_bulk_frame {
    zmq_msg_t frame;
};

/* Each gives false, with errno set, on failure. */
static inline bool channel_socket_set(void *socket, int option, int value) {
    return zmq_setsockopt(socket, option, &value, sizeof value) == 0;
}

#define UNINTERRUPTED(call) (TEMP_FAILURE_RETRY(call) >= 0)

#endif

#include "common/control/zeromq.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/eventfd.h>

#include "common/base/clock.h"

enum {
    CURVE_FRAME_OVERHEAD = 64,
    MOST_THREADS = 8,
    /* A context takes two for each thread and three more. The rest is for the application's other
     * threads, which may open some meanwhile. */
    DESCRIPTORS_FOR_CONTEXT = 2 * MOST_THREADS + 16,
    KEEPALIVE_SECONDS = 5,
    SHORTEST_SILENCE_MS = 20000
};

/* libzmq aborts the process if it cannot get the descriptors of a context's threads. */
static wsync_status check_free_descriptors(wsync_error *error) {
    int opened[DESCRIPTORS_FOR_CONTEXT];
    int count = 0;
    while (count < DESCRIPTORS_FOR_CONTEXT && (opened[count] = eventfd(0, EFD_CLOEXEC)) >= 0) {
        count++;
    }
    wsync_status status =
        count == DESCRIPTORS_FOR_CONTEXT
            ? WSYNC_OK
            : error_from_errno(error, "%d file descriptors must be free, and %d are",
                               DESCRIPTORS_FOR_CONTEXT, count);
    while (count > 0) {
        close(opened[--count]);
    }
    return status;
}

wsync_status zeromq_context_create(bool moves_bulk, void **context, wsync_error *error) {
    TRY(check_free_descriptors(error));
    *context = zmq_ctx_new();
    if (!*context) {
        return zeromq_failure(error, "make a context");
    }
    cpu_set_t cores;
    if (moves_bulk && sched_getaffinity(0, sizeof cores, &cores) == 0) {
        zmq_ctx_set(*context, ZMQ_IO_THREADS, SMALLER(MOST_THREADS, (CPU_COUNT(&cores) + 1) / 2));
    }
    return WSYNC_OK;
}

/* Has the kernel end a connection over a cut link, so that the connector makes a new one. ZeroMQ's
 * own heartbeats would also end it during one large message. */
static bool limit_silence(void *socket, int64_t timeout) {
    int64_t limit = SMALLER(LARGER(timeout / MILLISECOND, SHORTEST_SILENCE_MS), INT32_MAX);
    return zeromq_set(socket, ZMQ_TCP_KEEPALIVE, 1) &&
           zeromq_set(socket, ZMQ_TCP_KEEPALIVE_IDLE, KEEPALIVE_SECONDS) &&
           zeromq_set(socket, ZMQ_TCP_KEEPALIVE_INTVL, KEEPALIVE_SECONDS) &&
           zeromq_set(socket, ZMQ_TCP_MAXRT, (int)limit);
}

wsync_status zeromq_socket_create(void *context, int type, uint64_t largest_frame,
                                  int64_t tcp_timeout, void **socket, int *descriptor,
                                  wsync_error *error) {
    void *made = *socket = zmq_socket(context, type);
    int64_t largest = (int64_t)largest_frame + CURVE_FRAME_OVERHEAD;
    size_t descriptor_size = sizeof *descriptor;
    bool done = made && zeromq_set(made, ZMQ_LINGER, CHANNEL_LINGER_MS) &&
                zeromq_set(made, ZMQ_SNDHWM, CHANNEL_QUEUED_MESSAGES) &&
                zeromq_set(made, ZMQ_RCVHWM, CHANNEL_QUEUED_MESSAGES) &&
                zmq_setsockopt(made, ZMQ_MAXMSGSIZE, &largest, sizeof largest) == 0 &&
                zmq_getsockopt(made, ZMQ_FD, descriptor, &descriptor_size) == 0 &&
                (tcp_timeout == 0 || limit_silence(made, tcp_timeout));
    return done ? WSYNC_OK : zeromq_failure(error, "make a socket");
}

bool zeromq_refresh(void *socket) {
    int events = 0;
    size_t size = sizeof events;
    TEMP_FAILURE_RETRY(zmq_getsockopt(socket, ZMQ_EVENTS, &events, &size));
    return (events & ZMQ_POLLIN) != 0;
}

bool zeromq_events_open(void *context, void *socket, int kinds, int most, void **events) {
    static atomic_uint opened;
    char name[32];
    snprintf(name, sizeof name, "inproc://events-%u", atomic_fetch_add(&opened, 1));
    *events = zmq_socket(context, ZMQ_PAIR);
    return *events && zeromq_set(*events, ZMQ_LINGER, 0) && zeromq_set(*events, ZMQ_RCVHWM, most) &&
           UNINTERRUPTED(zmq_socket_monitor(socket, name, kinds)) &&
           UNINTERRUPTED(zmq_connect(*events, name));
}

bool zeromq_events_next(void *events, zeromq_event *event) {
    char frame[sizeof event->kind + sizeof event->value];
    if (!UNINTERRUPTED(zmq_recv(events, frame, sizeof frame, ZMQ_DONTWAIT))) {
        return false;
    }
    memcpy(&event->kind, frame, sizeof event->kind);
    memcpy(&event->value, frame + sizeof event->kind, sizeof event->value);
    /* The second frame names the endpoint. */
    TEMP_FAILURE_RETRY(zmq_recv(events, frame, sizeof frame, ZMQ_DONTWAIT));
    return true;
}

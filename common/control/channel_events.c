#include "common/control/channel_events.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

bool channel_events_open(void *context, void *socket, int kinds, int most, void **events) {
    static atomic_uint opened;
    char name[32];
    snprintf(name, sizeof name, "inproc://events-%u", atomic_fetch_add(&opened, 1));
    *events = zmq_socket(context, ZMQ_PAIR);
    return *events && channel_socket_set(*events, ZMQ_LINGER, 0) &&
           channel_socket_set(*events, ZMQ_RCVHWM, most) &&
           UNINTERRUPTED(zmq_socket_monitor(socket, name, kinds)) &&
           UNINTERRUPTED(zmq_connect(*events, name));
}

bool channel_events_next(void *events, channel_event *event) {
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

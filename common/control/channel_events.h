/* What ZeroMQ reports of a socket's connections. */
#ifndef COMMON_CONTROL_CHANNEL_EVENTS_H
#define COMMON_CONTROL_CHANNEL_EVENTS_H

#include "common/control/channel_socket.h"

typedef struct channel_event {
    uint16_t kind; /* a ZMQ_EVENT_ */
    int value;     /* a descriptor or an errno, by its kind */
} channel_event;

/* False, with errno set, on failure. Either way, the caller ends the socket's monitor and then
 * closes *events. Once about `most` are unread, ZeroMQ's thread waits; 0 is no limit. */
bool channel_events_open(void *context, void *socket, int kinds, int most, void **events);
bool channel_events_next(void *events, channel_event *event);

#endif

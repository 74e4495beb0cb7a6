/* A connector's connection: makes it, follows its state, and remakes it when ZeroMQ gives up. */
#ifndef COMMON_CONTROL_CHANNEL_RECONNECTOR_H
#define COMMON_CONTROL_CHANNEL_RECONNECTOR_H

#include "common/control/channel_address.h"
#include "common/control/channel_inflow.h"

/* Starts zeroed. */
typedef struct channel_reconnector {
    void *context; /* borrowed, like the socket */
    void *socket;
    void *events;
    char target[300];
    bool connected;
    int64_t lost_at;     /* 0 unless a connection has ended and ZeroMQ has not tried again */
    unsigned rejections; /* handshakes in a row that the listener broke off */
    bool is_tcp;
    bool is_vouched_for; /* it is known to be a listener that breaks them off */
    void *probe;         /* a plain connection, which finds that out */
    channel_inflow inflow;
} channel_reconnector;

/* Only if it `may_wait` does it ask a name server itself. */
WSYNC_MUST_USE wsync_status channel_reconnector_start(channel_reconnector *self, void *context,
                                                      void *socket, const channel_address *address,
                                                      bool may_wait, wsync_error *error);

/* Brings the state up to date, without touching the socket. */
void channel_reconnector_watch(channel_reconnector *self);

/* Connects afresh if ZeroMQ has given up. True if it touched the socket. */
bool channel_reconnector_revive(channel_reconnector *self);

/* Whether the listener turns us away, as opposed to being absent. */
bool channel_reconnector_is_rejected(const channel_reconnector *self);

/* Call before the socket is closed. */
void channel_reconnector_stop(channel_reconnector *self);

#endif

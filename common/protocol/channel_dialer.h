/* A connector's connection: makes it, follows its state, and remakes it when ZeroMQ gives up. */
#ifndef COMMON_PROTOCOL_CHANNEL_DIALER_H
#define COMMON_PROTOCOL_CHANNEL_DIALER_H

#include "common/protocol/channel_address.h"
#include "common/protocol/channel_inflow.h"

/* Starts zeroed. */
typedef struct channel_dialer {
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
} channel_dialer;

/* Only if it `may_wait` does it ask a name server itself. */
WSYNC_MUST_USE wsync_status channel_dialer_start(channel_dialer *self, void *context, void *socket,
                                                 const channel_address *address, bool may_wait,
                                                 wsync_error *error);

/* Brings the state up to date, without touching the socket. */
void channel_dialer_watch(channel_dialer *self);

/* Connects afresh if ZeroMQ has given up. True if it touched the socket. */
bool channel_dialer_revive(channel_dialer *self);

/* Whether the listener turns us away, as opposed to being absent. */
bool channel_dialer_is_rejected(const channel_dialer *self);

/* Call before the socket is closed. */
void channel_dialer_stop(channel_dialer *self);

#endif

/* Bounds the connections of a tcp:// listener that have not passed their handshake, by closing the
 * oldest. Otherwise clients with no key could take every descriptor of the process.
 *
 * ZeroMQ does not say whose handshake has succeeded, so a connection has passed once a message has
 * come over it, or once it has outlived ZeroMQ's limit on a handshake. */
#ifndef COMMON_CONTROL_CHANNEL_HANDSHAKES_H
#define COMMON_CONTROL_CHANNEL_HANDSHAKES_H

#include "common/control/channel.h"

typedef struct channel_handshakes channel_handshakes;

/* Before the socket binds. It starts a thread. `endpoint` is for the log, and must outlive it. */
WSYNC_MUST_USE wsync_status channel_handshakes_start(void *context, void *socket, int listening,
                                                     const char *endpoint,
                                                     channel_handshakes **self, wsync_error *error);
/* For each message, with the descriptor that it came over. */
void channel_handshakes_pass(channel_handshakes *self, int descriptor, channel_peer peer);
/* Before the socket is closed. Takes NULL. */
void channel_handshakes_stop(channel_handshakes *self);

#endif

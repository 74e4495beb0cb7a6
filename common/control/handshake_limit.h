/* Bounds the connections of a tcp:// listener that have not passed their handshake, by closing the
 * oldest. Otherwise clients with no key could take every descriptor of the process.
 *
 * ZeroMQ does not say whose handshake has succeeded, so a connection has passed once a message has
 * come over it, or once it has outlived ZeroMQ's limit on a handshake. */
#ifndef COMMON_CONTROL_HANDSHAKE_LIMIT_H
#define COMMON_CONTROL_HANDSHAKE_LIMIT_H

#include "common/control/channel_types.h"

typedef struct handshake_limit handshake_limit;

/* Before the socket binds. It starts a thread. `endpoint` is for the log, and must outlive it. */
WSYNC_MUST_USE wsync_status handshake_limit_start(void *context, void *socket, int listening,
                                                  const char *endpoint, handshake_limit **self,
                                                  wsync_error *error);
/* For each message, with the descriptor that it came over. */
void handshake_limit_note_message(handshake_limit *self, int descriptor, channel_peer peer);
/* Before the socket is closed. Takes NULL. */
void handshake_limit_stop(handshake_limit *self);

#endif

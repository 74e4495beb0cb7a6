/* One socket of a connector: a ZeroMQ DEALER that connects, follows the connection's state, and
 * connects again when ZeroMQ gives up. The calls mean what those of channel.h do. */
#ifndef COMMON_CONTROL_CONNECTOR_SOCKET_H
#define COMMON_CONTROL_CONNECTOR_SOCKET_H

#include "common/control/channel_address.h"
#include "common/control/zeromq.h"

typedef struct connector_socket connector_socket;

/* `first` is the connector's first socket, or NULL for that socket itself. `affinity` is a bit for
 * the context's thread that serves it, or 0 for any. */
WSYNC_MUST_USE wsync_status connector_socket_open(void *context, const settings *values,
                                                  const channel_address *address,
                                                  const connector_socket *first, uint64_t affinity,
                                                  connector_socket **self, wsync_error *error);
/* Takes NULL. */
void connector_socket_close(connector_socket *self);

channel_result connector_socket_send(connector_socket *self, span message);
bool connector_socket_receive(connector_socket *self, span *message);
bool connector_socket_has_unread(connector_socket *self);
/* Moves the bulk frame of the last message to `into`, which is initialised. */
void connector_socket_take_bulk_frame(connector_socket *self, zmq_msg_t *into);
int connector_socket_descriptor(const connector_socket *self);

bool connector_socket_is_connected(connector_socket *self);
int64_t connector_socket_progress(connector_socket *self, int64_t now);
WSYNC_MUST_USE wsync_status connector_socket_check(connector_socket *self, wsync_error *error);

#endif

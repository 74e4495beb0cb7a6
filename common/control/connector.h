/* The connecting end of a channel: one or more sockets, to one listener or to several, which share
 * a ZeroMQ context and are polled through one descriptor. */
#ifndef COMMON_CONTROL_CONNECTOR_H
#define COMMON_CONTROL_CONNECTOR_H

#include "common/control/connector_socket.h"

typedef struct connector connector;

/* Opens socket 0. Only a connector that `moves_bulk` is fit for many more. *self may be set on
 * failure too, and must then be closed. */
WSYNC_MUST_USE wsync_status connector_open(const settings *values, const channel_address *address,
                                           bool moves_bulk, connector **self, wsync_error *error);
/* Takes NULL. */
void connector_close(connector *self);

WSYNC_MUST_USE wsync_status connector_add(connector *self, const settings *values,
                                          const channel_address *address, channel_peer *number,
                                          wsync_error *error);
void connector_remove(connector *self, channel_peer number);

/* The socket, for any use but receiving. NULL if it has been removed. */
connector_socket *connector_use(connector *self, channel_peer number);

/* Tries socket 0 first, and then the others in turn. */
bool connector_receive(connector *self, channel_peer *number, span *message);
int connector_descriptor(const connector *self);

#endif

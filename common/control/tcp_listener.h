/* The listener of a tcp:// endpoint: a ZeroMQ ROUTER. Sending and receiving mean what they do in
 * channel.h. */
#ifndef COMMON_CONTROL_TCP_LISTENER_H
#define COMMON_CONTROL_TCP_LISTENER_H

#include "common/control/channel_types.h"
#include "common/settings/settings.h"

typedef struct tcp_listener tcp_listener;

/* *self may be set on failure too, and must then be closed. */
WSYNC_MUST_USE wsync_status tcp_listener_create(const settings *values, bool moves_bulk,
                                                uint64_t largest_message, tcp_listener **self,
                                                wsync_error *error);
/* Takes over `listening`, even if it fails. `endpoint` is for the log, and must outlive it. */
WSYNC_MUST_USE wsync_status tcp_listener_start(tcp_listener *self, int listening,
                                               const char *endpoint, wsync_error *error);
/* Takes NULL. */
void tcp_listener_close(tcp_listener *self);

/* `bulk` is optional. */
channel_result tcp_listener_send(tcp_listener *self, channel_peer peer, span message,
                                 const channel_bulk *bulk);
bool tcp_listener_receive(tcp_listener *self, channel_peer *peer, span *message);
bool tcp_listener_has_unread(tcp_listener *self);
int tcp_listener_descriptor(const tcp_listener *self);

#endif

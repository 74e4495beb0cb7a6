/* The listener of a local endpoint. It speaks ZeroMQ's wire protocol (ZMTP 3.0) as a ROUTER would,
 * because libzmq aborts the process if no descriptor is free when a local connection arrives.
 *
 * A thread of its own accepts, reads, and writes what a send could not. The calls mean what those
 * of channel.h do. */
#ifndef COMMON_CONTROL_LOCAL_LISTENER_H
#define COMMON_CONTROL_LOCAL_LISTENER_H

#include "common/control/channel_types.h"

typedef struct local_listener local_listener;

/* Takes over `listening`, even if it fails. `endpoint` is for the log, and must outlive it. */
WSYNC_MUST_USE wsync_status local_listener_start(int listening, const char *endpoint,
                                                 uint64_t largest_message, local_listener **self,
                                                 wsync_error *error);
/* Takes NULL. */
void local_listener_close(local_listener *self);

/* `bulk` is optional. */
channel_result local_listener_send(local_listener *self, channel_peer peer, span message,
                                   const channel_bulk *bulk);
bool local_listener_receive(local_listener *self, channel_peer *peer, span *message);
bool local_listener_has_unread(local_listener *self);
int local_listener_descriptor(const local_listener *self);

#endif

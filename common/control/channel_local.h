/* The listener of a local endpoint. It speaks ZeroMQ's wire protocol (ZMTP 3.0) as a ROUTER would,
 * because libzmq aborts the process if no descriptor is free when a local connection arrives.
 *
 * A thread of its own accepts, reads, and writes what a send could not. The calls mean what those
 * of channel.h do. */
#ifndef COMMON_CONTROL_CHANNEL_LOCAL_H
#define COMMON_CONTROL_CHANNEL_LOCAL_H

#include "common/control/channel.h"

typedef struct channel_local channel_local;

/* Takes over `listening`, even if it fails. `endpoint` is for the log, and must outlive it. */
WSYNC_MUST_USE wsync_status channel_local_start(int listening, const char *endpoint,
                                                uint64_t largest_message, channel_local **self,
                                                wsync_error *error);
/* Takes NULL. */
void channel_local_close(channel_local *self);

/* `load` is optional. */
channel_result channel_local_send(channel_local *self, channel_peer peer, span message,
                                  const channel_load *load);
/* Replaces the contents of `message`. */
bool channel_local_receive(channel_local *self, channel_peer *peer, blob *message);
bool channel_local_has_unread(channel_local *self);
int channel_local_descriptor(const channel_local *self);

#endif

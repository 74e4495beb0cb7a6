/* Messages between one listener (to ZeroMQ, a ROUTER) and its connectors (DEALERs).
 *
 * Only this user can reach a local endpoint, and only a peer with the key a tcp:// one. Messages
 * between two ends arrive whole and in order. Nothing here blocks except channel_close, and the
 * look-up of a host's name when a channel is opened. One thread at a time may use a channel;
 * threads may take turns under a mutex. A forked child may only close the channels that it
 * inherits, which leaves the parent's unharmed. */
#ifndef COMMON_CONTROL_CHANNEL_H
#define COMMON_CONTROL_CHANNEL_H

#include "common/control/channel_types.h"
#include "common/settings/settings.h"

typedef struct channel channel;

/* Both read `endpoint`, `security` and `key_file`. `scope` keeps the bare names of different
 * services apart: "sync" or "group". An endpoint with a live listener is WSYNC_ERR_IN_USE; what a
 * killed one left is reclaimed. A connector keeps trying in the background, also after losing its
 * listener. */
WSYNC_MUST_USE wsync_status channel_listen(const settings *values, const char *scope,
                                           channel **self, wsync_error *error);
WSYNC_MUST_USE wsync_status channel_connect(const settings *values, const char *scope,
                                            channel **self, wsync_error *error);

/* For a listener that does not know its tcp:// address yet: nobody can connect until
 * channel_start_listening has succeeded. */
WSYNC_MUST_USE wsync_status channel_listen_later(const settings *values, const char *scope,
                                                 channel **self, wsync_error *error);
WSYNC_MUST_USE wsync_status channel_start_listening(channel *self, const char *endpoint,
                                                    wsync_error *error);
bool channel_is_listening(const channel *self);

/* On a connector of the scope "sync": opens another socket, which shares the first one's threads
 * and key. Pass the endpoint through channel_address_look_up first: with a host's name in it, one
 * of those threads would wait for the name server. */
WSYNC_MUST_USE wsync_status channel_add_socket(channel *self, const settings *values,
                                               const char *endpoint, channel_peer *socket,
                                               wsync_error *error);
void channel_remove_socket(channel *self, channel_peer socket);
/* Whether a socket's handshake is done. */
bool channel_is_connected(channel *self, channel_peer socket);

/* When part of an unfinished message last arrived on a connector's socket, or 0 if that is not
 * known. On a slow link that is the only sign of progress for a long time. It costs a system
 * call. */
int64_t channel_socket_progress(channel *self, channel_peer socket, int64_t now);

/* Gives queued messages a moment to leave, and removes the listener's files. */
void channel_close(channel *self);

/* As the user wrote it, but with the real port in place of 0. */
const char *channel_endpoint(const channel *self);

/* Copies the message. A connector is CHANNEL_UNREACHABLE until its handshake is done, and keeps
 * nothing for later: try again every millisecond or so. What it sent just as a connection ended
 * is lost or reaches the next listener. What had arrived can still be received. */
channel_result channel_send(channel *self, channel_peer peer, span message);
/* The same from a listener, with bulk bytes behind the message. */
channel_result channel_send_bulk(channel *self, channel_peer peer, span message, channel_bulk load);

/* False if nothing is waiting. The message is valid until the next receive. */
bool channel_receive(channel *self, channel_peer *peer, span *message);
/* Whether a message waits that may be from `peer`: a listener cannot tell whose it is. Like a send,
 * it may clear the descriptor's readiness; see channel_descriptor. */
bool channel_has_unread(channel *self, channel_peer peer);
/* Bulk bytes as they arrived, at any alignment. They may outlive their channel. */
typedef struct channel_bulk_frame channel_bulk_frame;

/* On a connector: the bulk bytes of the message just received, which may be none. NULL if memory
 * runs out. */
channel_bulk_frame *channel_take_bulk_frame(channel *self);
span channel_bulk_frame_bytes(channel_bulk_frame *self);
/* Takes NULL. */
void channel_bulk_frame_destroy(channel_bulk_frame *self);

/* Becomes readable when there may be something to receive. It is edge-triggered, and any send may
 * clear it: poll it only after a receive that gave false, with no send since. The first
 * channel_add_socket changes which descriptor it is. */
int channel_descriptor(const channel *self);

/* On a connector: fails while waiting cannot help, as when the listener refuses our key. */
WSYNC_MUST_USE wsync_status channel_check(channel *self, wsync_error *error);
WSYNC_MUST_USE wsync_status channel_check_socket(channel *self, channel_peer socket,
                                                 wsync_error *error);

#endif

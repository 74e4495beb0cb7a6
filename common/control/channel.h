/* Messages between one listener (to ZeroMQ, a ROUTER) and its connectors (DEALERs).
 *
 * Only this user can reach a local endpoint, and only a holder of the key a tcp:// one. Messages
 * between two ends arrive whole and in order. Nothing here blocks except channel_close, and the
 * look-up of a host's name when a channel is opened. One thread at a time may use a channel;
 * threads may take turns under a mutex. A forked child may only close the channels that it
 * inherits, which leaves the parent's unharmed. */
#ifndef COMMON_CONTROL_CHANNEL_H
#define COMMON_CONTROL_CHANNEL_H

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/control/channel_bulk_frame.h"
#include "common/settings/settings.h"

#define CHANNEL_MAX_MESSAGE_BYTES (UINT64_C(512) << 20)
/* A producer takes less, since it has many peers. */
#define CHANNEL_MAX_REQUEST_BYTES (UINT64_C(64) << 20)

enum {
    /* A message to a listener is cut into frames of this size. ZeroMQ holds a whole frame for a
     * client that has shown no key yet, but never two. */
    CHANNEL_REQUEST_FRAME_BYTES = 64 << 10,
    CHANNEL_QUEUED_MESSAGES = 1024, /* for each peer, each way */
    CHANNEL_LINGER_MS = 1000 /* a close can take all of it if a peer closes at the same moment */
};

typedef struct channel channel;

/* To a listener, one connection, and never 0; a reconnection is a new peer. To a connector, one of
 * its lines, of which the first is 0. */
typedef uint64_t channel_peer;

typedef enum channel_result {
    CHANNEL_SENT,
    CHANNEL_FULL,       /* the peer has stopped reading */
    CHANNEL_UNREACHABLE /* not connected, or no longer */
} channel_result;

/* Both read `endpoint`, `curve` and `key_file`. `scope` keeps the bare names of different services
 * apart: "sync" or "group". An endpoint with a live listener is WSYNC_ERR_IN_USE; what a killed one
 * left is reclaimed. A connector keeps trying in the background, also after losing its listener. */
WSYNC_MUST_USE wsync_status channel_listen(const settings *values, const char *scope,
                                           channel **self, wsync_error *error);
WSYNC_MUST_USE wsync_status channel_connect(const settings *values, const char *scope,
                                            channel **self, wsync_error *error);

/* On a connector of the scope "sync": makes another line, which shares its threads and key. Give it
 * what channel_address_look_up gave: a name would hold up one of those threads. */
WSYNC_MUST_USE wsync_status channel_dial(channel *self, const settings *values,
                                         const char *endpoint, channel_peer *line,
                                         wsync_error *error);
void channel_hang_up(channel *self, channel_peer line);
/* Whether a line's handshake is done. */
bool channel_is_connected(channel *self, channel_peer line);

/* When bytes last arrived on a line for a message that is not whole yet, or 0 if none are known to
 * have. On a slow link that is the only sign of progress for a long time. It costs a system
 * call. */
int64_t channel_line_progress(channel *self, channel_peer line, int64_t now);

/* Gives queued messages a moment to leave, and removes the listener's files. */
void channel_close(channel *self);

/* As the user wrote it, but with the real port in place of 0. */
const char *channel_endpoint(const channel *self);

/* Copies the message. A connector is CHANNEL_UNREACHABLE until its handshake is done, and keeps
 * nothing for later: try again every millisecond or so. What it sent just as a connection ended
 * is lost or reaches the next listener. What had arrived can still be received. */
channel_result channel_send(channel *self, channel_peer peer, span message);
/* The same from a listener, with bulk bytes behind the message. */
channel_result channel_send_loaded(channel *self, channel_peer peer, span message,
                                   channel_load load);

/* False if nothing is waiting. The message is valid until the next receive. */
bool channel_receive(channel *self, channel_peer *peer, span *message);
/* Whether a message waits that may be from `peer`: a listener cannot tell whose it is. It may
 * swallow the descriptor's edge, as a send does. */
bool channel_has_unread(channel *self, channel_peer peer);
/* On a connector: what came behind the message just received, which may be nothing. NULL if memory
 * runs out. */
channel_bulk_frame *channel_take_bulk_frame(channel *self);

/* Changes with the first channel_dial. Becomes readable when there may be something to receive. It
 * is edge-triggered, and any send may swallow the edge: poll it only after a receive that gave
 * false, with no send since. */
int channel_descriptor(const channel *self);

/* On a connector: fails while waiting cannot help, as when the listener refuses our key. */
WSYNC_MUST_USE wsync_status channel_check(channel *self, wsync_error *error);
WSYNC_MUST_USE wsync_status channel_check_line(channel *self, channel_peer line,
                                               wsync_error *error);

/* For the listeners' own files: logs why a connection cannot be accepted. */
void channel_warn_of_accept(const char *endpoint, int cause);

#endif

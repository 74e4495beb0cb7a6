/* One process's hold on an endpoint: the listening socket and, for a local one, its files.
 *
 * ZeroMQ would unlink whatever lies at a local path, even a live socket or a user's file, so the
 * socket is made here and handed to it. */
#ifndef COMMON_CONTROL_ENDPOINT_LOCK_H
#define COMMON_CONTROL_ENDPOINT_LOCK_H

#include "common/control/channel_address.h"

#define ENDPOINT_LOCK_SUFFIX ".wsync-lock"

/* Starts zeroed, and must not move while it is held. */
typedef struct endpoint_lock {
    struct endpoint_lock *next;
    bool held;
    socket_address bound;
    int lock; /* -1 for TCP */
    char lock_path[sizeof((channel_address){0}).path + sizeof ENDPOINT_LOCK_SUFFIX];
} endpoint_lock;

/* The caller owns *listening. In a child that is forked while the lock is held, its file, that
 * socket and its connections are closed, so that they end with this process. */
WSYNC_MUST_USE wsync_status endpoint_lock_take(endpoint_lock *self, const channel_address *address,
                                               int *listening, wsync_error *error);

uint16_t endpoint_lock_port(const endpoint_lock *self);

/* Removes the files. Does nothing unless the lock is held. */
void endpoint_lock_release(endpoint_lock *self);

/* Logs the errno for which a listener cannot accept a connection. */
void endpoint_warn_of_accept(const char *endpoint, int cause);

#endif

/* Who may use a channel: CURVE with one shared key over TCP, and this user alone locally. */
#ifndef COMMON_CONTROL_AUTH_H
#define COMMON_CONTROL_AUTH_H

#include <pthread.h>

#include "common/control/key.h"
#include "common/control/zeromq.h"

/* Starts zeroed, and must not move. */
typedef struct auth {
    char key_path[PATH_MAX]; /* "" without CURVE */
    uint8_t public_key[KEY_BYTES];
    bool checking;
    void *requests; /* the checking thread's ZAP socket */
    pthread_t thread;
} auth;

/* Call these before the socket binds or connects. A listener's starts a thread, which inherits the
 * caller's signal mask. */
WSYNC_MUST_USE wsync_status auth_start_listener(auth *self, const char *key_file, void *context,
                                                void *socket, wsync_error *error);
WSYNC_MUST_USE wsync_status auth_start_connector(auth *self, const char *key_file, void *socket,
                                                 wsync_error *error);
/* Takes the key of the connector's first socket, since the file may have gone or changed. */
WSYNC_MUST_USE wsync_status auth_copy_connector(auth *self, const auth *first, void *first_socket,
                                                void *socket, wsync_error *error);

/* Whether a frame from a local socket was sent by a process of this user. */
bool auth_is_own_user(const zmq_msg_t *frame);

/* Call once the context has been terminated. */
void auth_finish(auth *self);

#endif

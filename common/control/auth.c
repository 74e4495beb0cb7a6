#include "common/control/auth.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The frames of a request, in ZeroMQ's authentication protocol (ZAP). */
enum {
    ZAP_REQUEST_ID = 1,
    ZAP_CLIENT_KEY = 6,
    Z85_KEY_BYTES = KEY_BYTES / 4 * 5 + 1
};

/* Both ends use the same key pair, so each proves that it holds the one secret. */
static wsync_status use_key(auth *self, const char *key_file, void *socket, wsync_error *error) {
    secret_key key;
    TRY(key_load(key_file, &key, error));
    memcpy(self->key_path, key.path, sizeof key.path);
    char secret_text[Z85_KEY_BYTES];
    char public_text[Z85_KEY_BYTES];
    bool done = zmq_z85_encode(secret_text, key.bytes, KEY_BYTES) &&
                zmq_curve_public(public_text, secret_text) == 0 &&
                zmq_z85_decode(self->public_key, public_text) &&
                zmq_setsockopt(socket, ZMQ_CURVE_SECRETKEY, key.bytes, KEY_BYTES) == 0;
    explicit_bzero(key.bytes, sizeof key.bytes);
    explicit_bzero(secret_text, sizeof secret_text);
    return done ? WSYNC_OK : zeromq_failure(error, "use CURVE");
}

static bool send_reply(void *socket, const void *id, size_t id_size, bool allowed) {
    return UNINTERRUPTED(zmq_send(socket, "1.0", 3, ZMQ_SNDMORE)) &&
           UNINTERRUPTED(zmq_send(socket, id, id_size, ZMQ_SNDMORE)) &&
           UNINTERRUPTED(zmq_send(socket, allowed ? "200" : "400", 3, ZMQ_SNDMORE)) &&
           UNINTERRUPTED(zmq_send(socket, "", 0, ZMQ_SNDMORE)) && /* status text */
           UNINTERRUPTED(zmq_send(socket, "", 0, ZMQ_SNDMORE)) && /* user id */
           UNINTERRUPTED(zmq_send(socket, "", 0, 0));             /* metadata */
}

/* False once the context is being terminated. */
static bool answer_request(const auth *self) {
    char id[KEY_BYTES];
    size_t id_size = 0;
    bool allowed = false;
    for (int index = 0, more = 1; more; index++) {
        char frame[KEY_BYTES];
        long size = TEMP_FAILURE_RETRY(zmq_recv(self->requests, frame, sizeof frame, 0));
        size_t more_size = sizeof more;
        if (size < 0 || zmq_getsockopt(self->requests, ZMQ_RCVMORE, &more, &more_size) != 0) {
            return false;
        }
        if (index == ZAP_REQUEST_ID && size <= KEY_BYTES) {
            id_size = (size_t)size;
            memcpy(id, frame, id_size);
        } else if (index == ZAP_CLIENT_KEY) {
            allowed = size == KEY_BYTES && memcmp(frame, self->public_key, KEY_BYTES) == 0;
        }
    }
    return send_reply(self->requests, id, id_size, allowed);
}

static void *check_keys(void *context) {
    auth *self = context;
    /* Without a handler CURVE admits any key, so nothing but the end of the context stops this. */
    while (answer_request(self) || errno != ETERM) {
    }
    zmq_close(self->requests);
    return NULL;
}

wsync_status auth_start_listener(auth *self, const char *key_file, void *context, void *socket,
                                 wsync_error *error) {
    TRY(use_key(self, key_file, socket, error));
    self->requests = zmq_socket(context, ZMQ_REP);
    if (self->requests && zeromq_set(self->requests, ZMQ_LINGER, 0) &&
        UNINTERRUPTED(zmq_bind(self->requests, "inproc://zeromq.zap.01")) &&
        zeromq_set(socket, ZMQ_CURVE_SERVER, 1) &&
        zmq_setsockopt(socket, ZMQ_ZAP_DOMAIN, "weightsync", strlen("weightsync")) == 0) {
        errno = pthread_create(&self->thread, NULL, check_keys, self);
        self->checking = errno == 0;
    }
    if (self->checking) {
        return WSYNC_OK;
    }
    wsync_status status = zeromq_failure(error, "check keys");
    if (self->requests) {
        zmq_close(self->requests);
    }
    return status;
}

static wsync_status expect_same_key(const auth *self, void *socket, wsync_error *error) {
    bool done = zmq_setsockopt(socket, ZMQ_CURVE_PUBLICKEY, self->public_key, KEY_BYTES) == 0 &&
                zmq_setsockopt(socket, ZMQ_CURVE_SERVERKEY, self->public_key, KEY_BYTES) == 0;
    return done ? WSYNC_OK : zeromq_failure(error, "use CURVE");
}

wsync_status auth_start_connector(auth *self, const char *key_file, void *socket,
                                  wsync_error *error) {
    TRY(use_key(self, key_file, socket, error));
    return expect_same_key(self, socket, error);
}

wsync_status auth_copy_connector(auth *self, const auth *first, void *first_socket, void *socket,
                                 wsync_error *error) {
    *self = *first;
    uint8_t secret[KEY_BYTES];
    size_t size = sizeof secret;
    bool done = zmq_getsockopt(first_socket, ZMQ_CURVE_SECRETKEY, secret, &size) == 0 &&
                zmq_setsockopt(socket, ZMQ_CURVE_SECRETKEY, secret, size) == 0;
    explicit_bzero(secret, sizeof secret);
    return done ? expect_same_key(self, socket, error) : zeromq_failure(error, "use CURVE");
}

bool auth_is_own_user(const zmq_msg_t *frame) {
    /* "localhost:uid:gid:pid", from the kernel. A peer's own properties cannot replace it. */
    const char *address = zmq_msg_gets(frame, "Peer-Address");
    const char *colon = address ? strchr(address, ':') : NULL;
    return colon && strtoul(colon + 1, NULL, 10) == geteuid();
}

void auth_finish(auth *self) {
    if (self->checking) {
        pthread_join(self->thread, NULL);
    }
}

/* The secret of both ends of a tcp:// endpoint. docs/reference/security.md has its format. */
#ifndef COMMON_CONTROL_KEY_H
#define COMMON_CONTROL_KEY_H

#include <limits.h>

#include "common/base/error.h"

enum {
    KEY_BYTES = 32
};

typedef struct secret_key {
    uint8_t bytes[KEY_BYTES];
    char path[PATH_MAX]; /* that it was read from */
} secret_key;

/* Writes a new key, readable only by this user. The file appears whole or not at all. Never
 * overwrites: a path that exists is WSYNC_ERR_IN_USE. */
WSYNC_MUST_USE wsync_status key_create(const char *path, wsync_error *error);

/* "" stands for the user's own file, which is made on first use. */
WSYNC_MUST_USE wsync_status key_load(const char *path, secret_key *key, wsync_error *error);

#endif

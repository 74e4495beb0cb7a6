/* Bulk bytes that travel as a message's second frame, and that neither end's channel copies. */
#ifndef COMMON_PROTOCOL_CHANNEL_CARGO_H
#define COMMON_PROTOCOL_CHANNEL_CARGO_H

#include "common/base/memory.h"

/* On their way out. They are read until `release` is called, exactly once and on any thread, which
 * also happens if the send fails. */
typedef struct channel_load {
    char *data;
    size_t size;
    void (*release)(void *data, void *context);
    void *context;
} channel_load;

/* As they arrived, at any alignment. It may outlive its channel. */
typedef struct channel_cargo channel_cargo;

span channel_cargo_bytes(channel_cargo *self);
/* Takes NULL. */
void channel_cargo_destroy(channel_cargo *self);

#endif

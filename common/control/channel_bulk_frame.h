/* Bulk bytes that travel as a message's second frame, and that neither end's channel copies. */
#ifndef COMMON_CONTROL_CHANNEL_BULK_FRAME_H
#define COMMON_CONTROL_CHANNEL_BULK_FRAME_H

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
typedef struct channel_bulk_frame channel_bulk_frame;

span channel_bulk_frame_bytes(channel_bulk_frame *self);
/* Takes NULL. */
void channel_bulk_frame_destroy(channel_bulk_frame *self);

#endif

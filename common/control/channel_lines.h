/* A connector's further connections, to its own listener or to others, behind one descriptor. */
#ifndef COMMON_CONTROL_CHANNEL_LINES_H
#define COMMON_CONTROL_CHANNEL_LINES_H

#include "common/control/channel.h"

typedef struct channel_line {
    channel *connector; /* NULL for a free place */
    bool is_stirred;    /* its descriptor may not show that something has arrived */
} channel_line;

/* Starts zeroed. Line number n is at place n - 1. */
typedef struct channel_lines {
    channel_line *places;
    size_t count;
    size_t capacity;
    int descriptor; /* an epoll, once there are places */
    size_t turn;
    int64_t swept_at;
} channel_lines;

/* Takes over `connector`, unless it fails. `first` is the descriptor of line 0. */
WSYNC_MUST_USE wsync_status channel_lines_add(channel_lines *self, int first, channel *connector,
                                              channel_peer *line, wsync_error *error);
void channel_lines_remove(channel_lines *self, channel_peer line);

/* For any use of the line but receiving. NULL if it has been removed. */
channel *channel_lines_use(channel_lines *self, channel_peer line);

/* Takes the lines in turn. */
bool channel_lines_receive(channel_lines *self, channel_peer *line, span *message);

void channel_lines_destroy(channel_lines *self);

#endif

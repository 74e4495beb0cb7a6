#include "common/control/channel_lines.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "common/base/clock.h"

/* A line's events are read, and a line that ZeroMQ gave up is made afresh, only when looked at. */
#define SWEEP_INTERVAL (100 * MILLISECOND)

static bool watch(const channel_lines *self, int descriptor, channel_peer line) {
    struct epoll_event wanted = {.events = EPOLLIN, .data.u64 = line};
    return epoll_ctl(self->descriptor, EPOLL_CTL_ADD, descriptor, &wanted) == 0;
}

static wsync_status start(channel_lines *self, int first, wsync_error *error) {
    self->descriptor = epoll_create1(EPOLL_CLOEXEC);
    if (self->descriptor >= 0 && watch(self, first, 0)) {
        self->places[self->count++] = (channel_line){0};
        return WSYNC_OK;
    }
    wsync_status status = error_from_errno(error, "cannot watch several connections");
    if (self->descriptor >= 0) {
        close(self->descriptor);
    }
    return status;
}

wsync_status channel_lines_add(channel_lines *self, int first, channel *connector,
                               channel_peer *line, wsync_error *error) {
    if (!array_reserve(&self->places, &self->capacity, self->count + 1, sizeof(*self->places))) {
        return error_no_memory(error);
    }
    if (self->count == 0) {
        TRY(start(self, first, error));
    }
    size_t place = 0;
    while (place < self->count && self->places[place].connector != NULL) {
        place++;
    }
    if (!watch(self, channel_descriptor(connector), place + 1)) {
        return error_from_errno(error, "cannot watch another connection");
    }
    self->places[place] = (channel_line){connector, true};
    self->count = LARGER(self->count, place + 1);
    *line = place + 1;
    return WSYNC_OK;
}

void channel_lines_remove(channel_lines *self, channel_peer line) {
    channel *connector = self->places[line - 1].connector;
    (void)epoll_ctl(self->descriptor, EPOLL_CTL_DEL, channel_descriptor(connector), NULL);
    channel_close(connector);
    self->places[line - 1] = (channel_line){0};
}

channel *channel_lines_use(channel_lines *self, channel_peer line) {
    self->places[line - 1].is_stirred = true;
    return self->places[line - 1].connector;
}

static bool receive_stirred(channel_lines *self, channel_peer *line, span *message) {
    for (size_t i = 0; i < self->count; i++) {
        self->turn = (self->turn + 1) % self->count;
        channel_line *next = &self->places[self->turn];
        if (next->is_stirred && next->connector != NULL &&
            channel_receive(next->connector, line, message)) {
            *line = self->turn + 1;
            return true;
        }
        next->is_stirred = false;
    }
    return false;
}

static void stir(channel_lines *self) {
    struct epoll_event ready[64];
    int count = epoll_wait(self->descriptor, ready, COUNT_OF(ready), 0);
    for (int i = 0; i < count; i++) {
        if (ready[i].data.u64 != 0) {
            self->places[ready[i].data.u64 - 1].is_stirred = true;
        }
    }
    int64_t now = clock_now();
    if (now - self->swept_at > SWEEP_INTERVAL) {
        self->swept_at = now;
        for (size_t i = 0; i < self->count; i++) {
            self->places[i].is_stirred = true;
        }
    }
}

bool channel_lines_receive(channel_lines *self, channel_peer *line, span *message) {
    if (self->count == 0) {
        return false;
    }
    if (receive_stirred(self, line, message)) {
        return true;
    }
    stir(self);
    return receive_stirred(self, line, message);
}

void channel_lines_destroy(channel_lines *self) {
    for (size_t i = 0; i < self->count; i++) {
        channel_close(self->places[i].connector);
    }
    if (self->count > 0) {
        close(self->descriptor);
    }
    free(self->places);
    *self = (channel_lines){0};
}

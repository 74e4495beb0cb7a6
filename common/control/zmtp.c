#include "common/control/zmtp.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

/* A frame is a byte of these flags, its size in 1 byte or in 8, and its body. */
enum {
    FRAME_MORE = 1,
    FRAME_LONG = 2,
    FRAME_COMMAND = 4,
    SHORT_HEAD_BYTES = 2,
    LONG_HEAD_BYTES = 9
};

enum {
    GREETING_BYTES = 64,
    SIGNATURE_BYTES = 10, /* which the major and the minor version follow */
    MECHANISM_AT = 12,
    READ_BYTES = 8192
};

typedef struct zmtp_unsent {
    struct zmtp_unsent *next;
    channel_bulk bulk;
    size_t written; /* of `head` and then of the bulk bytes */
    size_t head_bytes;
    char head[]; /* the message's frame, and the start of the bulk frame */
} zmtp_unsent;

bool zmtp_greet(int socket) {
    static const char ready[] = "\4\34\5READY\13Socket-Type\0\0\0\6ROUTER";
    char opening[GREETING_BYTES + sizeof ready] = "\xff\0\0\0\0\0\0\0\0\x7f\3\0NULL";
    memcpy(opening + GREETING_BYTES, ready, sizeof ready);
    return send(socket, opening, sizeof opening - 1, MSG_NOSIGNAL) == sizeof opening - 1;
}

zmtp_result zmtp_reader_fill(zmtp_reader *self, int socket) {
    blob *input = &self->input;
    if (self->parsed > 0) {
        input->size -= self->parsed;
        memmove(input->data, input->data + self->parsed, input->size);
        self->parsed = 0;
    }
    if (!array_reserve(&input->data, &input->capacity, input->size + READ_BYTES, 1)) {
        return ZMTP_ENDED;
    }
    ssize_t size = recv(socket, input->data + input->size, input->capacity - input->size, 0);
    if (size <= 0) {
        return size < 0 && errno == EAGAIN ? ZMTP_WAITS : ZMTP_ENDED;
    }
    input->size += (size_t)size;
    return ZMTP_DONE;
}

static zmtp_result read_greeting(zmtp_reader *self) {
    const uint8_t *bytes = (const uint8_t *)self->input.data;
    size_t size = self->input.size;
    if (bytes[0] != 0xff || (size > SIGNATURE_BYTES &&
                             (bytes[SIGNATURE_BYTES - 1] != 0x7f || bytes[SIGNATURE_BYTES] < 3))) {
        return ZMTP_ENDED;
    }
    if (size < GREETING_BYTES) {
        return ZMTP_WAITS;
    }
    self->is_greeted = memcmp(bytes + MECHANISM_AT, "NULL", sizeof "NULL") == 0;
    self->parsed = GREETING_BYTES;
    return self->is_greeted ? ZMTP_DONE : ZMTP_ENDED;
}

static zmtp_result read_frame(zmtp_reader *self, uint8_t *flags, span *body) {
    const char *start = self->input.data + self->parsed;
    size_t left = self->input.size - self->parsed;
    *flags = left > 0 ? (uint8_t)start[0] : 0;
    size_t head = (*flags & FRAME_LONG) != 0 ? LONG_HEAD_BYTES : SHORT_HEAD_BYTES;
    if (left < head) {
        return ZMTP_WAITS;
    }
    uint64_t size = 0;
    for (size_t i = 1; i < head; i++) {
        size = size << 8 | (uint8_t)start[i];
    }
    if (size > CHANNEL_REQUEST_FRAME_BYTES) {
        return ZMTP_ENDED;
    }
    if (left - head < size) {
        return ZMTP_WAITS;
    }
    *body = (span){start + head, size};
    self->parsed += head + size;
    return ZMTP_DONE;
}

zmtp_result zmtp_reader_next(zmtp_reader *self, uint64_t largest, blob *message) {
    zmtp_result result = self->is_greeted ? ZMTP_DONE : read_greeting(self);
    uint8_t flags = 0;
    span body = {0};
    while (result == ZMTP_DONE && (result = read_frame(self, &flags, &body)) == ZMTP_DONE) {
        if ((flags & FRAME_COMMAND) != 0) {
            continue;
        }
        if (self->message.size + body.size > largest ||
            !blob_append(&self->message, body.data, body.size)) {
            return ZMTP_ENDED;
        }
        if ((flags & FRAME_MORE) == 0) {
            blob_destroy(message);
            *message = self->message;
            self->message = (blob){0};
            return ZMTP_DONE;
        }
    }
    return result;
}

void zmtp_reader_destroy(zmtp_reader *self) {
    blob_destroy(&self->input);
    blob_destroy(&self->message);
}

static char *start_frame(char *at, int flags, uint64_t size) {
    uint64_t stored = htobe64(size);
    at[0] = (char)(flags | FRAME_LONG);
    memcpy(at + 1, &stored, sizeof stored);
    return at + LONG_HEAD_BYTES;
}

bool zmtp_writer_add(zmtp_writer *self, span message, const channel_bulk *bulk) {
    size_t head_bytes = LONG_HEAD_BYTES + message.size + (bulk != NULL ? LONG_HEAD_BYTES : 0);
    zmtp_unsent *added = malloc(sizeof *added + head_bytes);
    if (added == NULL) {
        return false;
    }
    *added = (zmtp_unsent){.head_bytes = head_bytes};
    char *body = start_frame(added->head, bulk != NULL ? FRAME_MORE : 0, message.size);
    if (message.size > 0) {
        memcpy(body, message.data, message.size);
    }
    if (bulk != NULL) {
        added->bulk = *bulk;
        (void)start_frame(body + message.size, 0, bulk->size);
    }
    *(self->count++ > 0 ? &self->last->next : &self->first) = added;
    self->last = added;
    return true;
}

static void drop_first(zmtp_writer *self) {
    zmtp_unsent *dropped = self->first;
    self->first = dropped->next;
    self->count--;
    if (dropped->bulk.release != NULL) {
        dropped->bulk.release(dropped->bulk.data, dropped->bulk.context);
    }
    free(dropped);
}

/* Gives how many bytes the socket took, or -1. */
static ssize_t write_some(zmtp_unsent *next, int socket) {
    size_t of_head = SMALLER(next->written, next->head_bytes);
    size_t of_bulk = next->written - of_head;
    struct iovec rest[] = {{next->head + of_head, next->head_bytes - of_head}, {NULL, 0}};
    if (next->bulk.size > 0) {
        rest[1] = (struct iovec){next->bulk.data + of_bulk, next->bulk.size - of_bulk};
    }
    return sendmsg(socket, &(struct msghdr){.msg_iov = rest, .msg_iovlen = COUNT_OF(rest)},
                   MSG_NOSIGNAL);
}

void zmtp_writer_flush(zmtp_writer *self, int socket) {
    for (bool goes_on = true; goes_on && self->first != NULL;) {
        zmtp_unsent *next = self->first;
        ssize_t size = write_some(next, socket);
        if (size < 0 && errno != EAGAIN) {
            /* Nothing may follow part of a frame, whatever the cause was. */
            (void)shutdown(socket, SHUT_RDWR);
            zmtp_writer_destroy(self);
            return;
        }
        next->written += (size_t)LARGER(size, 0);
        bool is_out = next->written == next->head_bytes + next->bulk.size;
        goes_on = is_out && next->bulk.size == 0;
        if (is_out) {
            drop_first(self);
        }
    }
}

void zmtp_writer_destroy(zmtp_writer *self) {
    while (self->first != NULL) {
        drop_first(self);
    }
}

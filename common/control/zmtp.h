/* ZeroMQ's wire protocol, ZMTP 3.0 with no encryption, on one non-blocking socket of a listener. */
#ifndef COMMON_CONTROL_ZMTP_H
#define COMMON_CONTROL_ZMTP_H

#include "common/control/channel_types.h"

typedef enum zmtp_result {
    ZMTP_DONE,
    ZMTP_WAITS, /* for more bytes */
    ZMTP_ENDED  /* the peer has closed or broken the protocol, or memory has run out */
} zmtp_result;

/* Sends a ROUTER's whole side of the handshake. False if the peer has gone. */
bool zmtp_greet(int socket);

/* Starts zeroed. */
typedef struct zmtp_reader {
    blob input;
    size_t parsed; /* bytes of `input` */
    bool is_greeted;
    blob message; /* its frames so far */
} zmtp_reader;

/* Reads from the socket once. */
zmtp_result zmtp_reader_fill(zmtp_reader *self, int socket);
/* Replaces `message` with the next one's frames, joined, if all of them have been read. */
zmtp_result zmtp_reader_next(zmtp_reader *self, uint64_t largest, blob *message);
void zmtp_reader_destroy(zmtp_reader *self);

/* Messages that the socket has not taken yet. Starts zeroed. */
typedef struct zmtp_writer {
    struct zmtp_unsent *first;
    struct zmtp_unsent *last;
    size_t count;
} zmtp_writer;

/* Copies the message, and takes over the optional `bulk`. False, with neither done, if memory runs
 * out. */
bool zmtp_writer_add(zmtp_writer *self, span message, const channel_bulk *bulk);
/* Writes until the socket is full or a bulk frame is out. If the peer has gone, it drops
 * everything. */
void zmtp_writer_flush(zmtp_writer *self, int socket);
void zmtp_writer_destroy(zmtp_writer *self);

#endif

/* Whether part of a message is arriving over a TCP connection. ZeroMQ shows only whole messages, so
 * this compares them with the kernel's count of bytes. Pings alone are never progress. */
#ifndef COMMON_CONTROL_RECEIVE_PROGRESS_H
#define COMMON_CONTROL_RECEIVE_PROGRESS_H

#include <stddef.h>
#include <stdint.h>

/* Starts zeroed but for the descriptor, which is ZeroMQ's. */
typedef struct receive_progress {
    int descriptor;
    uint64_t accounted; /* bytes that were counted before, or that belong to whole messages */
    int64_t progress_at;
} receive_progress;

/* For each message that has been received. */
void receive_progress_count(receive_progress *self, size_t message_bytes);

/* When part of an unfinished message last arrived, or 0 if that is not known. */
int64_t receive_progress_time(receive_progress *self, int64_t now);

#endif

/* Whether part of a message is arriving over a TCP connection. ZeroMQ shows only whole messages, so
 * this compares them with the kernel's count of bytes. Pings alone are never progress. */
#ifndef COMMON_CONTROL_CHANNEL_INFLOW_H
#define COMMON_CONTROL_CHANNEL_INFLOW_H

#include <stddef.h>
#include <stdint.h>

/* Starts zeroed but for the descriptor, which is ZeroMQ's. */
typedef struct channel_inflow {
    int descriptor;
    uint64_t explained; /* bytes that were seen before, or that whole messages may have taken */
    int64_t progress_at;
} channel_inflow;

/* For each message that has been received. */
void channel_inflow_count(channel_inflow *self, size_t message_bytes);

/* As channel_line_progress. */
int64_t channel_inflow_progress(channel_inflow *self, int64_t now);

#endif

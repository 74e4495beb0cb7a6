#include "common/control/channel_inflow.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "common/base/clock.h"

enum {
    MOST_FRAMING_BYTES = 128, /* that ZeroMQ and CURVE add to a message */
    LEAST_PROGRESS_BYTES =
        1024 /* more than the handshake, or a few pings that are yet to be read */
};

void channel_inflow_count(channel_inflow *self, size_t message_bytes) {
    self->explained += message_bytes + MOST_FRAMING_BYTES;
}

int64_t channel_inflow_progress(channel_inflow *self, int64_t now) {
    struct tcp_info facts = {0};
    socklen_t size = sizeof facts;
    if (getsockopt(self->descriptor, IPPROTO_TCP, TCP_INFO, &facts, &size) != 0) {
        return 0;
    }
    uint64_t arrived = facts.tcpi_bytes_received;
    if (arrived >= self->explained + LEAST_PROGRESS_BYTES) {
        self->progress_at = now - facts.tcpi_last_data_recv * MILLISECOND;
        self->explained = arrived;
    } else if (arrived < self->explained) {
        self->explained = arrived;
    }
    return self->progress_at;
}

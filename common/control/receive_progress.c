#include "common/control/receive_progress.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "common/base/clock.h"

enum {
    MOST_FRAMING_BYTES = 128, /* that ZeroMQ and CURVE add to a message */
    /* More than the handshake, or a few pings that are yet to be read. */
    LEAST_PROGRESS_BYTES = 1024
};

void receive_progress_count(receive_progress *self, size_t message_bytes) {
    self->accounted += message_bytes + MOST_FRAMING_BYTES;
}

int64_t receive_progress_time(receive_progress *self, int64_t now) {
    struct tcp_info facts = {0};
    socklen_t size = sizeof facts;
    if (getsockopt(self->descriptor, IPPROTO_TCP, TCP_INFO, &facts, &size) != 0) {
        return 0;
    }
    uint64_t arrived = facts.tcpi_bytes_received;
    if (arrived >= self->accounted + LEAST_PROGRESS_BYTES) {
        self->progress_at = now - facts.tcpi_last_data_recv * MILLISECOND;
        self->accounted = arrived;
    } else if (arrived < self->accounted) {
        self->accounted = arrived;
    }
    return self->progress_at;
}

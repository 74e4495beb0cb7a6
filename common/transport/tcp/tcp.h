/* What the two ends of the tcp transport agree on. */
#ifndef COMMON_TRANSPORT_TCP_TCP_H
#define COMMON_TRANSPORT_TCP_TCP_H

#include "common/transport/sender_receiver.h"

enum {
    /* A whole ring is cut into about this many parts at most, so that they fit in one connection's
     * queue. A consumer takes no more than twice as many for one chunk. */
    TCP_PARTS_IN_RING = 256
};

/* Small enough to spread a chunk over the connections, and to stay in a cache between the
 * threads. */
#define TCP_USUAL_PART_BYTES (UINT64_C(1) << 20)

#endif

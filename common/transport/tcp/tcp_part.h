/* The tcp transport's messages. A consumer sends one with no body over each further connection, or
 * stripe, to say that parts of this update may come there. The producer sends parts. */
#ifndef COMMON_TRANSPORT_TCP_TCP_PART_H
#define COMMON_TRANSPORT_TCP_TCP_PART_H

#include "common/control/codec.h"

enum {
    /* A whole ring is cut into about this many parts at most, so that they fit in one connection's
     * queue. A consumer takes no more than twice as many for one chunk. */
    TCP_PARTS_IN_RING = 256
};

/* Small enough to spread a chunk over the connections, and to stay in a cache between the
 * threads. */
#define TCP_USUAL_PART_BYTES (UINT64_C(1) << 20)

/* The frame that follows it has the bytes of chunk `index` from `offset`. */
typedef struct tcp_part {
    uint64_t index;
    uint64_t offset;
} tcp_part;

extern const codec_schema tcp_part_schema;

#endif

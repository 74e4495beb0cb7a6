/* Who gets an update as a delta. Each tcp lane keeps a delta base; those of its readers that hold
 * it get patches, and the others the same chunks whole. All are called with the event loop's lock
 * held, and do nothing without the `delta` setting. */
#ifndef PRODUCER_SEND_DELTAS_H
#define PRODUCER_SEND_DELTAS_H

#include "producer/producer.h"

/* Once it is known who reads each lane. It lets go of the lock meanwhile, as the next does. */
WSYNC_MUST_USE wsync_status deltas_start(wsync_producer *self, wsync_error *error);
/* Before the lane's next chunk is announced, or its end. */
WSYNC_MUST_USE wsync_status deltas_advance(wsync_producer *self, size_t lane_index, bool is_chunk,
                                           wsync_error *error);
/* Once the update is over: lowers the consumer's `bytes` by what patches saved. */
void deltas_account(const wsync_producer *self, peer *reader);

/* A sender takes the readers that get patches for a lane of their own. */
static inline size_t deltas_sender_lane(size_t lane_index, bool is_patched) {
    return lane_index + (is_patched ? PRODUCER_MOST_LANES : 0);
}

#endif

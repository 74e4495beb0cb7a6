/* What the files of the engine's side share. */
#ifndef CONSUMER_ATOMIC_ATOMIC_PARTS_H
#define CONSUMER_ATOMIC_ATOMIC_PARTS_H

#include "consumer/atomic/atomic.h"
#include "consumer/atomic/receive_thread.h"
#include "consumer/atomic/replica_group.h"

struct atomic_side {
    receive_thread receive_thread;
    replica_group replica_group;
    uint64_t binding_generation; /* the consumer's count, when the worker was last told */
    bool has_voted;              /* on how the update ends */

    /* For each destination, the entry of the spare that it is copied from. */
    uint32_t *sources;
    size_t source_capacity;
    bool fetches; /* some are on the host, and their entries on the GPU */
};

/* Before the first write, or the first batch. */
void atomic_touch(wsync_update *update);

#endif

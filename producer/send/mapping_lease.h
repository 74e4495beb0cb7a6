/* How long consumers may keep their mappings of the caller's tensors.
 *
 * A mapping keeps memory that the caller gives back, and the caller does that without notice, often
 * just before something else needs the room. Mapping anew takes several times as long as an update.
 * So mappings end with each publish, until the memory has shown that it stays from one publish to
 * the next. If it is given back after that, the mappings are recalled as soon as that is seen, and
 * the next memory must stay for twice as long. */
#ifndef PRODUCER_SEND_MAPPING_LEASE_H
#define PRODUCER_SEND_MAPPING_LEASE_H

#include "common/transport/resources.h"
#include "producer/machine/machine.h"

/* Starts zeroed, but for the first two. The rest is under the event loop's lock, which the calls
 * take. */
typedef struct mapping_lease {
    resources *own;
    producer_machine *machine;
    uint64_t publishes; /* that the present memory has been shared for */
    uint64_t trial;     /* how many of them end the mappings */
    bool are_kept;
} mapping_lease;

/* For memory that has just been shared, and once the caller has had it unmapped: what the caller
 * then frees is not given back without notice. */
void mapping_lease_start(mapping_lease *self);
/* After each publish. Unless the mappings may stay, it waits briefly for consumers to unmap. */
void mapping_lease_end_publish(mapping_lease *self, bool has_pages);
/* Any thread, with the lease as `context`: some of the memory is gone. It does not wait. */
void mapping_lease_recall(void *context);

#endif

/* The tensors of the producer's offers. A manifest travels only when it changes, so the last is
 * kept. An update from an iterator may have none, and its tensors are then listed as they arrive.
 */
#ifndef CONSUMER_INPUT_OFFERED_TENSORS_H
#define CONSUMER_INPUT_OFFERED_TENSORS_H

#include "common/shard/shard_map.h"
#include "consumer/machine/machine.h"

/* Starts zeroed. */
typedef struct offered_tensors {
    manifest listed;   /* the last that came with an offer, unless that was a shard map */
    shard_map holders; /* the last shard map, or one that was made of `listed` */
    uint64_t epoch;
    uint64_t id;
    uint64_t generation; /* how many manifests and shard maps there have been */
    blob encoded;        /* entries on their way out of the machine */

    manifest arriving; /* of an update with no manifest */
    manifest numbered; /* the last of those that was given a number */
    uint64_t arrivals; /* how many different ones there have been */
    bool is_numbered;  /* `arriving` is */
} offered_tensors;

/* The next two are for each offer that is taken. The first needs the lock, and is quick. */
WSYNC_MUST_USE wsync_status offered_tensors_copy(offered_tensors *self,
                                                 const consumer_machine *machine,
                                                 wsync_error *error);
WSYNC_MUST_USE wsync_status offered_tensors_decode(offered_tensors *self, const offer *taken,
                                                   const manifest **tensors, wsync_error *error);

/* Adds the entries in `encoded`, which came with a chunk, to `arriving`. */
WSYNC_MUST_USE wsync_status offered_tensors_add_arrived(offered_tensors *self, wsync_error *error);
/* A number that is the last update's exactly if its tensors are. It is 0 until this has been called
 * with `have_all_arrived`. */
uint64_t offered_tensors_number_arrived(offered_tensors *self, bool have_all_arrived);

/* Which rank holds what, also for a producer with one rank that holds everything. */
WSYNC_MUST_USE wsync_status offered_tensors_map(offered_tensors *self, const offer *taken,
                                                const shard_map **holders, wsync_error *error);

void offered_tensors_destroy(offered_tensors *self);

#endif

/* The producer's driver: what its files share. */
#ifndef PRODUCER_PRODUCER_H
#define PRODUCER_PRODUCER_H

#include <weightsync/weightsync.h>

#include "common/shard/shard_map.h"
#include "common/transport/resources.h"
#include "producer/changes.h"
#include "producer/language_binding.h"
#include "producer/machine/machine.h"
#include "producer/ranks/copies.h"
#include "producer/ranks/rank_group.h"
#include "producer/send/lane.h"
#include "producer/send/quantizer.h"

/* The next step that the other ranks expect of this one. */
typedef enum rank_update_next_step {
    NEXT_STEP_NONE,
    NEXT_STEP_CONSUMER_LIST,
    NEXT_STEP_OUTCOME
} rank_update_next_step;

/* What the ranks share. Starts zeroed. */
typedef struct rank_update {
    shard_map holders;
    uint64_t shard_map_id;
    uint64_t *consumers; /* that accepted from rank 0 */
    size_t count;
    size_t capacity;
    uint64_t *expected; /* those of them that read this rank */
    size_t expected_capacity;
    blob encoded;
} rank_update;

/* What the routes on offer depend on. */
typedef struct offered_supply {
    bool is_registered;
    wsync_device gpu;
    uint64_t cut_manifest;
} offered_supply;

/* How updates are offered when no caller of the library waits for them. Zeroed otherwise. */
typedef struct offer_policy {
    bool catches_up; /* it is the latest update again, for the consumers that lack it */
    /* Whether to recall the offer. It is called with the event loop's lock held. */
    bool (*gives_way)(void *context);
    void *context;
} offer_policy;

/* A sender's last refusal of a consumer. */
typedef struct standing_refusal {
    bool stands;
    uint64_t members; /* the sum of the ids of those that it had admitted */
} standing_refusal;

/* The update being sent. */
typedef struct sending {
    bool is_open;
    bool is_offered;
    bool is_over; /* `failure` and `report` are set */
    bool resumes; /* unless this is: it was only one round of the publish */
    wsync_publish_options options;
    uint64_t revision;
    read_check read_check;
    bool is_disjoint;        /* the caller's tensors share no memory, unless they are tied */
    const source *listed;    /* NULL while tensors are added with no list */
    const manifest *tensors; /* the listed or the added ones */
    bool replays;            /* lanes pack `listed` by their plans, whenever a slot is free */
    bool is_adding;          /* the caller gives the tensors one at a time */
    size_t added;            /* how many of `listed` it has given, */
    uint32_t entries;        /* and how many entries of the stream those make */

    gpu_uuid gpu;   /* that the offer names */
    span shard_map; /* empty unless there are shards or several ranks */
    rank_update_next_step next_step;
    unsigned started_senders; /* a bit for each transport whose sender has been started */
    uint64_t wire_bytes;
    uint64_t earlier_wire_bytes; /* of its earlier rounds */

    int64_t started_at;
    int64_t waiting;
    int64_t planning;
    int64_t advanced_at; /* since when it has waited for nothing but the GPU */
    int64_t tended_at;

    wsync_error failure;
    wsync_report *report;
} sending;

struct wsync_producer {
    resources resources;
    producer_machine machine; /* under the event loop's lock */
    changes changes;          /* and so is this */
    read_check read_check;
    narrowing narrowing;
    quantizer quantizer;
    _Atomic uint64_t last_id; /* of sources, manifests and routes */

    source registered;
    source transient;
    source snapshot;
    const source *mappable;   /* what cuda-direct serves: `registered` or `snapshot` */
    uint64_t checked_listing; /* the last that was found fit for a full update */
    manifest added;
    blob added_entries;

    rank_group *rank_group;
    rank_update rank_update;
    copies copies;

    lane *lanes[PRODUCER_MOST_LANES];
    size_t lane_count;
    sender *senders[TRANSPORT_COUNT]; /* changed under the lock */
    /* Rises whenever a consumer that asked again might get another route. */
    uint64_t routes;
    offered_supply offered;
    standing_refusal refusals[TRANSPORT_COUNT];

    offer_policy offer_policy;
    uint64_t first_update; /* the first update with the present contents; those that catch up repeat
                              it */
    sending update;

    struct background *background; /* NULL until a publish does not wait; see background.h */
};

/* Of the whole model, once the update is listed or all its tensors have been added. */
static inline const manifest *producer_all_tensors(const wsync_producer *self) {
    return self->update.shard_map.size > 0 ? &self->rank_update.holders.tensors
                                           : self->update.tensors;
}

/* Makes `transient` the views, unless it is already. */
WSYNC_MUST_USE wsync_status producer_list_transient(wsync_producer *self, const wsync_view *views,
                                                    size_t count, bool needs_data,
                                                    wsync_error *error);

/* Once consumers have unmapped any other source. */
WSYNC_MUST_USE wsync_status producer_make_mappable(wsync_producer *self, const source *wanted,
                                                   wsync_error *error);

/* After sending_start: sends `listed`, unless `status` is a failure, whose cause must be in the
 * update's `failure`, and closes the update. */
wsync_status producer_publish_source(wsync_producer *self, const source *listed,
                                     wsync_status status, wsync_report **report,
                                     wsync_error *error);

/* Frees the lanes in the mask, once consumers have unmapped them. */
WSYNC_MUST_USE wsync_status producer_detach(wsync_producer *self, unsigned transports,
                                            int64_t patience, wsync_error *error);

#endif

/* The producer's driver: what its files share. */
#ifndef PRODUCER_PRODUCER_H
#define PRODUCER_PRODUCER_H

#include <weightsync/weightsync.h>

#include "common/transport/party.h"
#include "producer/lane.h"
#include "producer/machine.h"

/* The update being sent. */
typedef struct sending {
    bool is_open;
    bool is_offered;
    bool is_over; /* `failure` and `report` are set */
    wsync_publish_options options;
    const source *listed;    /* NULL while tensors are added one at a time */
    const manifest *tensors; /* the listed or the added ones */
    bool replays;            /* lanes pack `listed` by their plans, whenever a slot is free */

    gpu_uuid gpu; /* that the offer names */

    int64_t started_at;
    int64_t waiting;
    int64_t planning;
    int64_t advanced_at; /* since when it has waited for nothing but the GPU */
    int64_t tended_at;

    wsync_error failure;
    wsync_report *report;
} sending;

struct wsync_producer {
    party party;
    producer_machine machine; /* under the pump's lock */
    narrowing narrowing;
    uint64_t last_id; /* of sources, manifests and routes */

    source registered;
    source transient;
    manifest added;
    blob added_entries;

    lane lanes[TRANSPORT_COUNT];
    /* Rises whenever a consumer that asked again might get another route. */
    uint64_t routes;
    bool offered_registered;
    wsync_device offered_gpu;

    sending update;
};

/* Makes `transient` the views, unless it is already. */
WSYNC_MUST_USE wsync_status producer_list_transient(wsync_producer *self, const wsync_view *views,
                                                    size_t count, bool needs_data,
                                                    wsync_error *error);

/* Frees the lanes in the mask, once consumers have unmapped them. */
WSYNC_MUST_USE wsync_status producer_detach(wsync_producer *self, unsigned transports,
                                            int64_t patience, wsync_error *error);

/* With the lock held: fills in the update's report, and its failure if too few committed. */
void producer_report(wsync_producer *self);

#endif

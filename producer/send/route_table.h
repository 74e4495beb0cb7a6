/* The routes that consumers have asked for, each with its packer: granting, keeping and freeing
 * them. Unless noted, the event loop's lock is not held. */
#ifndef PRODUCER_SEND_ROUTE_TABLE_H
#define PRODUCER_SEND_ROUTE_TABLE_H

#include "producer/send/mapping_lease.h"
#include "producer/send/packer.h"
#include "producer/send/senders.h"

#define ALL_TRANSPORTS ((1U << TRANSPORT_COUNT) - 1)

/* Starts zeroed. */
typedef struct route_table {
    resources *own;
    producer_machine *machine;
    senders senders;
    packer *packers[PRODUCER_MOST_PACKERS]; /* the machine knows them by these indices */
    size_t count;
    uint64_t last_generation;
    uint64_t changes;
    const tensor_list *mappable; /* the one list whose tensors consumers may map, or NULL */
    bool is_callers;             /* that list's memory, so that it may be given back at any time */
    mapping_lease lease;

    /* Of the latest offer. */
    const tensor_list *list;
    bool offers_mapping;
    uint64_t cut_manifest; /* its manifest's id, or 0 if it cannot be sent in pieces */
    wsync_device gpu;
} route_table;

void route_table_init(route_table *self, resources *own, producer_machine *machine);
/* After senders_close, and once the event loop has stopped. */
void route_table_destroy(route_table *self);

/* Takes the thread's current GPU if the `transport` setting needs a ring on one. */
WSYNC_MUST_USE wsync_status route_table_claim_gpu(resources *own, wsync_error *error);

/* Before each offer: frees the rings that nobody uses, and tells the machine which routes remain.
 */
void route_table_prepare(route_table *self, const tensor_list *list, bool cuts);
/* After each publish: frees the rings that consumers asked for and then passed over, and ends the
 * mappings of the caller's tensors unless they may stay. */
void route_table_end_publish(route_table *self);
/* Rises whenever a consumer that chose its route again might get another. */
static inline uint64_t route_table_changes(const route_table *self) {
    return self->changes + self->senders.changes + self->machine->ended_pauses;
}
/* With the lock held, which it lets go of meanwhile: grants or refuses the route asked for. */
void route_table_serve(route_table *self, const peer *asker);

/* Frees the routes of the transports in the mask, once consumers have unmapped them. */
WSYNC_MUST_USE wsync_status route_table_detach(route_table *self, unsigned transports,
                                               int64_t wait_limit, wsync_error *error);
/* Lets consumers map this list's tensors, once they have unmapped any other's. */
WSYNC_MUST_USE wsync_status route_table_map(route_table *self, const tensor_list *list,
                                            bool is_callers, wsync_error *error);
/* Before the list changes: returns once no consumer maps its tensors. */
WSYNC_MUST_USE wsync_status route_table_unmap(route_table *self, const tensor_list *list,
                                              wsync_error *error);
/* The same before the list gets other tensors, but it waits for nobody if the memory that they map
 * has been given back already. */
WSYNC_MUST_USE wsync_status route_table_replace(route_table *self, const tensor_list *list,
                                                wsync_error *error);
/* Closes the route of the mapped tensors if their memory was freed and allocated again. A
 * consumer's mapping would otherwise go on showing the old values. Fails if it finds a tensor with
 * no memory, also where there is no such route. */
WSYNC_MUST_USE wsync_status route_table_check_mapping(route_table *self, wsync_error *error);
/* Closes that route at once, whoever still maps the tensors. */
void route_table_close_mapping(route_table *self);

#endif

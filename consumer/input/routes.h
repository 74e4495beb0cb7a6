/* The routes that a consumer has open, and its choice among them for an update. Unless noted, call
 * these without the event loop's lock. */
#ifndef CONSUMER_INPUT_ROUTES_H
#define CONSUMER_INPUT_ROUTES_H

#include "common/transport/resources.h"
#include "common/transport/route.h"
#include "consumer/machine/machine.h"

/* What the way of reading asks of a route. */
typedef struct route_needs {
    const char *against_mapping; /* static text: why mapped tensors will not do; or NULL */
    const char *against_casts;   /* the same, if the producer's tensors are not as it sends them */
    span wants;                  /* empty for the whole payload */
    uint64_t plan;               /* differs whenever `wants` may; 0 with none */
    size_t producers;            /* that are read together; 0 for one */
    bool prefers_reading;        /* see transport_order */
    unsigned timed_out;          /* that of the route set for the rank before this one */
} route_needs;

typedef struct route_set {
    resources *resources;
    consumer_machine *machine;
    char endpoint[SETTINGS_TEXT_BYTES];

    /* Under the lock, unless `in_use`: then only the caller's thread touches them. */
    route open[TRANSPORT_COUNT];
    bool in_use;
    bool is_lent; /* the caller may still read a borrowed batch, even if the update is over */
    bool closing;
    uint64_t changes; /* rises whenever a plan for the chosen route may no longer hold */

    /* The last choice, which holds for as long as what it was made from. */
    bool has_choice;
    uint64_t offered_routes;
    wsync_device gpu;
    route_needs needs;
    transport_kind chosen;
    wsync_error passed_over; /* only the message is used */
    bool lacks_trust;        /* for a transport between GPUs that it passed over */
    /* A bit for each transport that did not open in time, here or to an earlier rank. Waiting as
     * long for each of many ranks would outlast the producer's patience. */
    unsigned timed_out;
    blob ticket;
    blob peer_info;
    uint64_t writable_epoch; /* of a producer whose ring of pages could not be mapped */
} route_set;

void route_set_init(route_set *self, resources *own, consumer_machine *machine,
                    const char *endpoint);

/* Opens the fastest route that works for the taken update, and keeps every route mapped until
 * route_set_stop_using, which must follow whatever the result. */
WSYNC_MUST_USE wsync_status route_set_choose(route_set *self, route_needs needs,
                                             const manifest *tensors, wsync_error *error);
/* Keeps other threads from the routes in the same way, without choosing one. */
WSYNC_MUST_USE wsync_status route_set_start_using(route_set *self, wsync_error *error);
/* With the lock held, after the device has finished with them. */
void route_set_stop_using(route_set *self);

/* With the lock held. While a batch is lent, the routes stay mapped even if the update ends. */
void route_set_lend(route_set *self, bool is_lent);

/* On the caller's thread, between reads: releases the routes whose rings are the consumer's own. */
void route_set_free_own_rings(route_set *self);

/* Replaces `peer_info`. `opened` is NULL before an attach. */
WSYNC_MUST_USE wsync_status route_set_write_peer_info(route_set *self, transport_kind kind,
                                                      receiver *opened, wsync_error *error);
/* See route_fall_back. The next update chooses its route afresh. */
WSYNC_MUST_USE wsync_status route_set_fall_back(route_set *self, uint64_t first,
                                                wsync_error *error);

/* With the lock held, on any thread: unmaps what the producer wants back, unless it is in use. It
 * lets go of the lock meanwhile. */
void route_set_unmap_stale(route_set *self);

void route_set_destroy(route_set *self);

#endif

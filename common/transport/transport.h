/* What a transport is: how the bytes of an update get from a producer to a consumer. Code outside
 * this folder asks a transport what it can do, and never which one it is.
 *
 * To add one, give it a folder that defines its `transport_ops`, a row in transport.c, and its word
 * among the values of the setting `transport`. */
#ifndef COMMON_TRANSPORT_TRANSPORT_H
#define COMMON_TRANSPORT_TRANSPORT_H

#include "common/control/trust.h"
#include "common/memory/allocation_watch.h"
#include "common/plan/plan.h"
#include "common/settings/settings.h"
#include "common/tensor/view_list.h"
#include "common/transport/sender_receiver.h"

/* It needs nothing but the endpoint, so it finishes an update for a transport that has failed. */
#define TRANSPORT_FALLBACK TRANSPORT_TCP

/* What the producer needs a route for. */
typedef struct route_request {
    const settings *values;
    wsync_device gpu;        /* WSYNC_CPU if it has none */
    const manifest *sent;    /* of the registered tensors */
    const wsync_view *held;  /* one for each of its entries */
    const manifest *pieces;  /* all that the route will ever carry; NULL if that is not known */
    sender *sender;          /* the transport's, if it has one */
    bool is_writable;        /* a ring must be one that consumers map without a page's descriptor */
    freed_callback on_freed; /* optional: for memory of mapped tensors that is given back */
} route_request;

/* The producer's registered tensors, as it shares them or as a consumer has mapped them. */
typedef struct tensor_mapping tensor_mapping;

typedef struct mapping_ops {
    /* Both set *self on failure too. The ticket is not trusted. */
    wsync_status (*share)(tensor_mapping **self, const route_request *request, blob *ticket,
                          wsync_error *error);
    wsync_status (*open)(tensor_mapping **self, span ticket, const manifest *tensors, mapper user,
                         wsync_error *error);
    void (*close)(tensor_mapping *self);

    /* On the producer: sets *moved if any of the shared memory has been given back. Fails too if no
     * other has taken its place under the tensors. */
    wsync_status (*check)(const tensor_mapping *self, const view_list *registered, bool *moved,
                          wsync_error *error);
    bool (*has_pages)(const tensor_mapping *self);

    /* On a consumer: where entry `index` of the manifest that it was opened with lies. */
    plan_side (*locate)(const tensor_mapping *self, const manifest *tensors, size_t index);
    /* Whether any tensor is held in another dtype than the manifest's. */
    bool (*casts)(const tensor_mapping *self);
} mapping_ops;

/* The ring that a transport has unless the settings say otherwise. */
typedef struct ring_shape {
    uint64_t chunk_bytes;
    uint64_t slots;
    uint64_t least_chunk_bytes; /* when many rings share the memory of one */
} ring_shape;

typedef struct transport_ops {
    /* Both ends have a GPU, and that is where the bytes are. Otherwise a ring is in host memory,
     * unless the sender exposes it. */
    bool needs_gpus;
    bool needs_own_gpu; /* a consumer cannot use it from the producer's GPU */
    bool needs_digests; /* wrong bytes can seem to have arrived, so they are always checked */
    bool carries_deltas;
    bool has_ring_of_pages; /* which a consumer that cannot map it may ask to have `is_writable` */
    bool sends_one_copy_each; /* consumers of the same chunks do not share the bytes on the wire */

    /* Optional. Fails, having loaded nothing, if this host or these settings rule it out. */
    wsync_status (*check_possible)(const settings *values, wsync_error *error);

    /* It may put the weights on a network as they are; see transport_check_trust. */
    bool is_unencrypted;
    /* Optional, for such a one that can keep them off the network for a recipient that
     * `stays_on_host`. Fails, with the reason, if it cannot do so in this process. */
    wsync_status (*check_can_stay_on_host)(wsync_error *error);

    const char *advice; /* optional: what to set if it fails after the handshake */

    /* A transport has one of these two: consumers map the producer's tensors, or the producer packs
     * the tensors into a ring. */
    const mapping_ops *mapping;
    ring_shape (*usual_ring)(const route_request *request);

    /* These copy each chunk into a ring of the consumer's own. Both are NULL if the consumer maps
     * the producer's memory, and so must be on the same host. */
    const sender_ops *sender;
    const receiver_ops *receiver;
} transport_ops;

const transport_ops *transport_ops_of(transport_kind kind);
/* TRANSPORT_AUTO for a name that is no transport's. */
transport_kind transport_from_name(span name);

/* Both are false for TRANSPORT_AUTO. */
bool transport_maps_tensors(transport_kind kind);
bool transport_has_receiver(transport_kind kind);

/* Whether a consumer whose transport fails in this way during an update can get the rest over tcp.
 * It cannot if a peer is at fault. */
bool transport_can_fall_back(transport_kind kind, wsync_status failure);

/* Fails with WSYNC_ERR_AUTH, and says what to set, if the transport could take the weights off
 * their host unencrypted although the user has not allowed that. Each end asks before it runs any
 * other of the transport's code. */
WSYNC_MUST_USE wsync_status transport_check_trust(transport_kind kind, trust producer,
                                                  trust consumer, wsync_error *error);

/* The order in which `auto` tries them. A consumer that `prefers_reading` tries those that expose
 * the producer's ring before any other that has a receiver. */
void transport_order(bool prefers_reading, transport_kind order[TRANSPORT_COUNT]);

/* Bit 1 << kind for each transport that passes the test, such as one of the two above. */
unsigned transports_where(bool (*passes)(transport_kind kind));

#endif

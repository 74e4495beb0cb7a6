/* Takes each of the producer's updates into a spare copy, and sends it on from there. Only the
 * relay's thread uses it, once it is open. */
#ifndef RELAY_FORWARDER_H
#define RELAY_FORWARDER_H

#include "relay/outgoing.h"
#include "relay/uplink.h"

/* Starts zeroed, but for its first four members. */
typedef struct forwarder {
    wsync_producer *downstream;
    int64_t accept_timeout; /* the downstream setting */
    /* Takes over the report of each update that some consumer had a part in. */
    void (*keep_report)(void *context, wsync_report *report);
    void *context;

    spare_writer writer;
    uplink uplink;
    outgoing whole;
    outgoing changed; /* the tensors of a partial update */
    bool is_servable; /* `whole` is the latest update downstream, and is for every consumer */
    bool is_received; /* the update at hand */
    int64_t version;
} forwarder;

/* Its waits call the observer, with `context`. Destroy it on failure too, and before `downstream`.
 */
WSYNC_MUST_USE wsync_status forwarder_open(forwarder *self, const wsync_settings *upstream,
                                           wsync_observer observer, wsync_error *error);
void forwarder_destroy(forwarder *self);

/* Waits briefly for an update and forwards it, or else serves consumers that lack the last. It logs
 * the failures of updates, and fails only if the producer cannot be polled. */
WSYNC_MUST_USE wsync_status forwarder_step(forwarder *self, wsync_error *error);

#endif

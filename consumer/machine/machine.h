/* The consumer's side of the protocol. It is pure: events and the time go in, and messages come out
 * through the outbox. It touches no socket, thread, clock or device. */
#ifndef CONSUMER_MACHINE_MACHINE_H
#define CONSUMER_MACHINE_MACHINE_H

#include <weightsync/weightsync.h>

#include "common/device/device.h"
#include "common/protocol/message.h"

typedef struct offer {
    uint64_t epoch;
    uint64_t update; /* 0 for no offer */
    int64_t version;
    uint64_t revision; /* of the trainer's weights; a catch-up repeats it */
    bool partial;
    uint64_t base;       /* the earliest revision that a partial update can be added to */
    bool disjoint;       /* no two of the trainer's tensors share memory, unless they are tied */
    uint64_t manifest;   /* 0 if tensors are listed as they arrive */
    bool shard_map;      /* the manifest is one */
    bool cuts;           /* the producer can send pieces */
    uint64_t chunk_size; /* the producer's setting; 0 for auto */
    bool delta;          /* it can send deltas */
    uint64_t lead_epoch; /* from a rank above 0: the update of rank 0 that it is part of */
    uint64_t lead_update;
    uint64_t host;
    uint64_t routes;
    transport_kind transport; /* the only one that the producer allows, or TRANSPORT_AUTO */
    bool has_gpu;
    gpu_uuid gpu;
} offer;

typedef enum consumer_phase {
    CONSUMER_IDLE,     /* the update that was taken, if any, is over */
    CONSUMER_TAKEN,    /* the caller has seen the offer */
    CONSUMER_READING,  /* it has accepted */
    CONSUMER_PREPARED, /* it has read everything, and waits for the grant */
} consumer_phase;

/* The producer's answer to an attach. */
typedef struct route_answer {
    bool awaited;
    uint64_t generation;
    blob ticket;
    wsync_error refusal; /* if `generation` is 0 */
} route_answer;

typedef struct acceptance {
    transport_kind kind;
    uint64_t generation;
    const char *passed_over;
    uint64_t bytes;
    span peer_info;
    span sources;
    uint64_t base;        /* the update that patches may build on; 0 for none */
    const char *why_full; /* optional */
} acceptance;

typedef struct consumer_machine {
    const settings *values;
    outbox out;
    uint64_t id;
    /* Both 0 unless the owner sets them. Only rank 0's machine has the consumer's state. */
    size_t producer_rank;
    channel_peer line;
    int64_t ticked_at;

    uint64_t session; /* counts the producers lost, from 1 */
    uint64_t epoch;   /* 0 until welcomed */
    int64_t ping_interval;
    int64_t heard_at;
    int64_t alone_since; /* when it first tried to say hello in this session, or 0 */
    int64_t pinged_at;   /* or said hello */
    int64_t worked_at;   /* when the caller was last seen advancing the update */
    wsync_error refusal; /* why the producer will not have us; its status is WSYNC_OK if none */

    bool is_polling;          /* the owner's: the caller is waiting for an offer */
    wsync_error interruption; /* why that wait must end; the owner clears it */

    /* What to unmap as soon as no update uses it, and the request to answer then, if any. */
    bool unmap_rings;
    bool unmap_tensors;
    uint64_t detach_request;

    wsync_state state;
    int64_t version;
    uint64_t held_epoch;
    uint64_t held_update;
    uint64_t held_revision;
    bool touched;             /* something may have been written or handed over */
    wsync_state state_before; /* to return to if the update ends untouched */

    /* With apply = atomic the above are the spare copy's, and these are what the producer is
     * told. */
    wsync_state engine_state;
    int64_t engine_version;
    bool is_spent; /* the engine has become dirty since the spare was filled, and needs it again */

    offer pending;
    blob manifest; /* the last one received */
    uint64_t manifest_id;

    consumer_phase phase;
    offer taken;
    wsync_error outcome; /* of `taken`, once it is over */
    int64_t progress_at;
    route_answer answer;
    bool awaits_unused;
    blob unused;             /* the producer's answer to the last check */
    uint64_t loader_tensors; /* the owner's, for the producer's report */
    wsync_error why_loader;  /* only the message is used */
    uint64_t announced;
    uint64_t acked;
    uint64_t sizes[SETTINGS_MAX_SLOTS];       /* of the chunks not yet acked, by index */
    uint64_t delta_sizes[SETTINGS_MAX_SLOTS]; /* the same; 0 for one that comes whole */
    uint64_t base;                            /* of its acceptance */
    blob entries; /* that came with chunks, until the driver takes them */
    bool done;
    blob digests;
    bool confirms_later;
} consumer_machine;

/* `values` must outlive it. */
void consumer_machine_init(consumer_machine *self, const settings *values, uint64_t id, outbox out);
void consumer_machine_destroy(consumer_machine *self);

void consumer_machine_receive(consumer_machine *self, const message *received, int64_t now);
/* Gives the time at which it must next be called. */
int64_t consumer_machine_tick(consumer_machine *self, int64_t now);

/* Adds the epoch and the state. If it cannot be sent, the producer is lost. */
void consumer_machine_send(consumer_machine *self, message sent);
void consumer_machine_detached(consumer_machine *self, uint64_t request);
void consumer_machine_say_goodbye(consumer_machine *self);

/* What it holds was found to be wrong. */
void consumer_machine_mark_dirty(consumer_machine *self);

/* Makes the pending offer the update. False if there is none. */
bool consumer_machine_take(consumer_machine *self);

/* Gives the update's failure if it is over, as it may be after any event. The calls after this one
 * then do nothing. */
WSYNC_MUST_USE wsync_status consumer_machine_check(const consumer_machine *self,
                                                   wsync_error *error);
/* Fails if the update is partial and does not build on the version held. */
WSYNC_MUST_USE wsync_status consumer_machine_check_base(const consumer_machine *self,
                                                        wsync_error *error);
/* Before the first write. From here on, any end but a commit leaves the consumer dirty. */
void consumer_machine_touch(consumer_machine *self, int64_t now);
void consumer_machine_attach(consumer_machine *self, transport_kind kind, uint64_t held_generation,
                             span wants, span peer_info, int64_t now);
/* Names the tensors that this rank does not use. In a replica it then `awaits_unused`. */
void consumer_machine_name_unused(consumer_machine *self, span unused, int64_t now);
void consumer_machine_accept(consumer_machine *self, const acceptance *terms, int64_t now);
/* The device has finished reading the oldest chunk. */
void consumer_machine_ack(consumer_machine *self, int64_t now);
/* Asks for the grant, after `done` and the last ack. The update commits when that comes, and the
 * producer is told so at once unless `confirms_later`. */
void consumer_machine_prepare(consumer_machine *self, bool confirms_later, int64_t now);
/* Tells the producer that the granted commit took effect, or with a `failure` that it did not. */
void consumer_machine_confirm(consumer_machine *self, const wsync_error *failure);
/* For a machine with no producer, whose owner set the offer: commits with no grant. */
void consumer_machine_commit_alone(consumer_machine *self);
/* Ends the update and tells the producer why. */
void consumer_machine_fail(consumer_machine *self, const wsync_error *cause);

#endif

/* The consumer's side of the protocol. It is pure: events and the time go in, and messages come out
 * through the outbox. It touches no socket, thread, clock or device. Its owner may read its fields,
 * but changes them only through these calls. */
#ifndef CONSUMER_MACHINE_MACHINE_H
#define CONSUMER_MACHINE_MACHINE_H

#include <weightsync/weightsync.h>

#include "common/control/trust.h"
#include "common/device/device.h"
#include "common/protocol/message.h"

typedef struct offer {
    uint64_t epoch;
    uint64_t update; /* 0 for no offer */
    int64_t version;
    uint64_t revision; /* of the trainer's weights; a catch-up repeats it */
    bool partial;
    uint64_t base;        /* the earliest revision that a partial update can be added to */
    bool disjoint;        /* no two of the trainer's tensors share memory, unless they are tied */
    uint64_t manifest;    /* 0 if tensors are listed as they arrive */
    bool shard_map;       /* the manifest is one */
    bool cuts;            /* the producer can send pieces */
    bool broadcast;       /* suits the consumers that want the whole model */
    uint64_t chunk_size;  /* the producer's setting; 0 for auto */
    bool delta;           /* it can send deltas */
    uint64_t rank0_epoch; /* from a rank above 0: the update of rank 0 that it is part of */
    uint64_t rank0_update;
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

/* Which of the producer's memory a consumer must unmap. Zeroed for none. */
typedef struct unmap_request {
    bool rings;
    bool tensors;
    uint64_t number; /* to answer with; 0 if the producer is gone */
    uint64_t session;
} unmap_request;

typedef struct acceptance {
    transport_kind kind;
    uint64_t generation;
    const char *passed_over;
    bool lacks_trust; /* for a transport between GPUs that it passed over */
    uint64_t bytes;
    span peer_info;
    span sources;
    uint64_t base;        /* the update that deltas may build on; 0 for none */
    const char *why_full; /* optional */
} acceptance;

/* Whether the rest of the update comes by TRANSPORT_FALLBACK. */
typedef enum fallback_step {
    FALLBACK_NONE,
    FALLBACK_DUE, /* the transport has failed, and the owner must ask */
    FALLBACK_ASKED
} fallback_step;

typedef struct consumer_machine {
    const settings *values;
    outbox out;
    uint64_t id;
    trust trust;          /* its owner sets it */
    size_t producer_rank; /* only the machine for rank 0 has the consumer's state */
    channel_peer socket;
    int64_t ticked_at;

    uint64_t session; /* counts the producers lost, from 1 */
    uint64_t epoch;   /* 0 until welcomed */
    int64_t ping_interval;
    int64_t heard_at;
    int64_t alone_since; /* when it first tried to say hello in this session, or 0 */
    int64_t pinged_at;   /* or said hello */
    int64_t worked_at;   /* when the caller was last seen advancing the update */
    wsync_error refusal; /* why the producer will not have us; its status is WSYNC_OK if none */

    bool is_busy;       /* the caller is at work that takes a while, but is sure to end */
    int64_t held_until; /* the caller says that it is at work until then */

    bool is_polling; /* the caller waits for an offer, and stops if the producer drops this consumer
                      */
    wsync_error interruption; /* why that wait must end */

    unmap_request unmap; /* to be met as soon as no update uses the memory */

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
    bool needs_refill; /* the engine has become dirty since the spare was filled */

    offer pending;
    blob manifest; /* the last one received */
    uint64_t manifest_id;

    consumer_phase phase;
    offer taken;
    wsync_error outcome; /* of `taken`, once it is over */
    int64_t progress_at;
    route_answer answer;
    bool awaits_echo;
    bool awaits_unused;
    blob unused;             /* the producer's answer to the last check */
    uint64_t loader_tensors; /* for the producer's report */
    wsync_error why_loader;  /* only the message is used */
    uint64_t announced;
    uint64_t acked;
    uint64_t sizes[SETTINGS_MAX_SLOTS];       /* of the chunks not yet acked, by index */
    uint64_t delta_sizes[SETTINGS_MAX_SLOTS]; /* the same; 0 for one that comes whole */
    uint64_t base;                            /* of its acceptance */
    blob entries;             /* that came with chunks, until the owner takes them */
    transport_kind transport; /* of its acceptance */
    fallback_step fallback;
    wsync_error why_fallback;
    bool done;
    blob digests;
    bool confirms_later;
    bool is_following; /* for a rank above 0: its offer was taken, and its end is not yet seen */
} consumer_machine;

/* `values` must outlive it. */
void consumer_machine_init(consumer_machine *self, const settings *values, uint64_t id,
                           size_t producer_rank, channel_peer socket, outbox out);
void consumer_machine_destroy(consumer_machine *self);

void consumer_machine_receive(consumer_machine *self, const message *received, int64_t now);
/* Gives the time at which it must next be called. */
int64_t consumer_machine_tick(consumer_machine *self, int64_t now);

/* Adds the epoch and the state. If it cannot be sent, the producer is lost. */
void consumer_machine_send(consumer_machine *self, message sent);
void consumer_machine_say_goodbye(consumer_machine *self);

static inline bool consumer_machine_must_unmap(const consumer_machine *self) {
    return self->unmap.rings || self->unmap.tensors;
}
/* The owner takes the request, unmaps the memory, and then says so. */
unmap_request consumer_machine_take_unmap_request(consumer_machine *self);
void consumer_machine_unmapped(consumer_machine *self, unmap_request met);

/* The caller was advancing the update at that time. Pings say so, which keeps the producer from
 * timing it out. */
void consumer_machine_note_work(consumer_machine *self, int64_t at);
/* Bytes of a message from the producer were arriving at that time. */
void consumer_machine_note_traffic(consumer_machine *self, int64_t at);
void consumer_machine_set_busy(consumer_machine *self, bool is_busy);
void consumer_machine_hold(consumer_machine *self, int64_t until);

/* Starts or ends a wait for an offer. A drop that came before the wait is forgotten. */
void consumer_machine_set_polling(consumer_machine *self, bool is_polling);

/* For the machine that fills a spare copy: the state of the engine behind it. An update that
 * `has_ended` is not offered again, so an engine that it leaves dirty needs another. */
void consumer_machine_show_engine(consumer_machine *self, wsync_state state, int64_t version,
                                  bool has_ended);

/* The state that it returns to if the update ends before anything is written. */
static inline wsync_state consumer_machine_held_state(const consumer_machine *self) {
    return self->state == WSYNC_UPDATING ? self->state_before : self->state;
}
/* What it holds was found to be wrong. */
void consumer_machine_mark_dirty(consumer_machine *self);

/* Makes the pending offer the update. False if there is none. */
bool consumer_machine_take(consumer_machine *self);
/* For a machine with no producer, which only keeps the state: starts an update. A partial one
 * builds on whatever version it holds. */
void consumer_machine_take_local(consumer_machine *self, int64_t version, bool partial);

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
                             bool writable, span wants, span peer_info, int64_t now);
/* Swaps `into` with the ticket of the answer to an attach. */
void consumer_machine_take_ticket(consumer_machine *self, blob *into);
/* Replaces `into` with the entries that have come with chunks since the last call. */
void consumer_machine_take_entries(consumer_machine *self, blob *into);
void consumer_machine_report_loader(consumer_machine *self, uint64_t tensors, const char *why);
/* Names the tensors that this rank does not use. In a replica it then `awaits_unused`. */
void consumer_machine_name_unused(consumer_machine *self, span unused, int64_t now);
void consumer_machine_accept(consumer_machine *self, const acceptance *terms, int64_t now);
/* Its transport has failed. The fallback becomes due if that can help, and otherwise the update
 * fails. */
void consumer_machine_lose_transport(consumer_machine *self, const wsync_error *cause, int64_t now);
/* Once that is due: asks for the chunks from `first` on. */
void consumer_machine_fall_back(consumer_machine *self, uint64_t first, int64_t now);
/* The device has finished reading the oldest chunk. */
void consumer_machine_ack(consumer_machine *self, int64_t now);
/* It then `awaits_echo`. Whatever the producer had said by now arrives before the echo. */
void consumer_machine_ask_for_echo(consumer_machine *self, int64_t now);
/* Asks for the grant, after `done` and the last ack. The update commits when that comes, and the
 * producer is told so at once unless `confirms_later`. */
void consumer_machine_prepare(consumer_machine *self, bool confirms_later, int64_t now);
/* Tells the producer that the granted commit took effect, or with a `failure` that it did not. */
void consumer_machine_confirm(consumer_machine *self, const wsync_error *failure);
/* Commits a local update, which needs no grant. */
void consumer_machine_commit_local(consumer_machine *self);
/* Ends the update and tells the producer why. */
void consumer_machine_fail(consumer_machine *self, const wsync_error *cause);

#endif

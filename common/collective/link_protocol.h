/* What a link sends, and what it does on each message. Only these functions write the state. All
 * need the event loop's lock unless they say otherwise. */
#ifndef COMMON_COLLECTIVE_LINK_PROTOCOL_H
#define COMMON_COLLECTIVE_LINK_PROTOCOL_H

#include "common/collective/rendezvous.h"
#include "common/protocol/event_loop.h"

typedef enum rank_state {
    RANK_PRESENT,
    RANK_LEFT,
    RANK_DIED,
    RANK_FAILED
} rank_state;

typedef struct link_member {
    _Atomic(rank_state) state;
    channel_peer peer; /* rank 0 knows each rank's connection; 0 before it has joined */
    bool unreachable;  /* a ping could not be sent */
    bool has_part;
    blob part;
    int64_t heard_at;  /* its last ping */
    int64_t worked_at; /* its last ping that said it was at work */
} link_member;

/* Called with the lock held, at least every WAITER_INTERVAL and whenever a rank goes. */
typedef void (*link_monitor)(void *context, int64_t now);

/* Starts zeroed. */
typedef struct link_protocol {
    event_loop *event_loop;
    const rendezvous *rendezvous;
    int32_t rank;
    int32_t ranks;
    int64_t ping_interval;
    link_member *members;
    atomic_bool cancelled;
    atomic_bool has_failure; /* some rank has failed */
    atomic_bool needs_check; /* some rank is gone, or this one is cancelled */
    atomic_bool working;     /* since the last pings */
    bool formed;
    int32_t joined; /* how many ranks rank 0 has accepted */
    bool awaits_all_parts;
    blob all_parts; /* the last message with every rank's part */
    blob encoded;
    int64_t next_ping;
    wsync_error failure;      /* this rank's own */
    wsync_error peer_failure; /* the first that another rank reported */
    link_monitor monitor;
    void *monitor_context;
} link_protocol;

/* These three are for while the event loop is not running. */
WSYNC_MUST_USE wsync_status link_protocol_init(link_protocol *self, event_loop *loop,
                                               const rendezvous *found, wsync_error *error);
event_loop_hooks link_protocol_hooks(link_protocol *self);
void link_protocol_destroy(link_protocol *self);

/* Sends this rank's part of an exchange to rank 0. */
WSYNC_MUST_USE wsync_status link_protocol_send_part(link_protocol *self, span part,
                                                    wsync_error *error);
/* On rank 0, once it has every other rank's part: sends all parts to all ranks. */
WSYNC_MUST_USE wsync_status link_protocol_send_all_parts(link_protocol *self, span own,
                                                         wsync_error *error);
/* Points parts[rank] into `all_parts`. */
WSYNC_MUST_USE wsync_status link_protocol_read_parts(const link_protocol *self, span *parts,
                                                     wsync_error *error);

/* Both tell the other ranks, and do nothing if this rank is gone already. */
void link_protocol_leave(link_protocol *self);
void link_protocol_fail(link_protocol *self, const wsync_error *failure);

/* Writes why a wait for `rank` has failed: some rank is gone, or else the wait timed out. */
wsync_status link_protocol_explain(const link_protocol *self, int32_t rank, wsync_error *error);

void link_protocol_set_monitor(link_protocol *self, link_monitor monitor, void *context);

/* The rest need no lock. */
void link_protocol_cancel(link_protocol *self);

static inline void link_protocol_note_work(link_protocol *self) {
    atomic_store_explicit(&self->working, true, memory_order_relaxed);
}

static inline bool link_protocol_is_gone(const link_protocol *self, int32_t rank) {
    return atomic_load(&self->members[rank].state) != RANK_PRESENT;
}

#endif

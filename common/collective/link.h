/* A group's connections: every rank to rank 0, which passes on what they must all know.
 *
 * A rank is gone once it has failed, left or died. That alone fails nobody, since it may have done
 * its part of the call that the others are still in: a wait fails when a rank that it still needs
 * is gone, or any rank has failed. A progress thread carries the news while the caller is
 * elsewhere. */
#ifndef COMMON_COLLECTIVE_LINK_H
#define COMMON_COLLECTIVE_LINK_H

#include "common/collective/rendezvous.h"
#include "common/collective/tuning.h"
#include "common/protocol/event_loop.h"

typedef enum rank_state {
    RANK_PRESENT,
    RANK_LEFT,
    RANK_DIED,
    RANK_FAILED
} rank_state;

typedef struct link_rank_slot {
    _Atomic(rank_state) state;
    channel_peer peer; /* rank 0 knows each rank's connection; 0 before it has joined */
    bool unreachable;  /* a ping could not be sent */
    bool has_part;
    blob part;
    int64_t heard_at;  /* its last ping */
    int64_t worked_at; /* its last ping that said it was at work */
} link_rank_slot;

/* Called with the lock held, so it may use link_protocol.h: at least every WAITER_INTERVAL, and
 * after any news. */
typedef void (*link_watcher)(void *context, int64_t now);

/* Starts zeroed. */
typedef struct group_link {
    event_loop event_loop;
    rendezvous rendezvous;
    int32_t rank;
    int32_t ranks;
    link_rank_slot *rank_slots;
    span *parts; /* of the last exchange, by rank */
    atomic_bool cancelled;
    atomic_bool failed;   /* some rank has */
    atomic_bool troubled; /* some rank is gone, or this one is cancelled */

    /* See link_deadline.h. */
    int64_t patience;    /* 0 unless the link is patient */
    atomic_bool working; /* since the last pings */
    int64_t wait_began;  /* like the next, only for the caller's thread */
    bool awaits_arrival;

    /* The rest is under the event loop's lock. */
    bool formed;
    int32_t has_slot;
    bool awaits_bundle;
    blob bundle;
    blob encoded;
    int64_t next_ping;
    wsync_error failure;      /* this rank's own */
    wsync_error peer_failure; /* the first that another rank reported */
    link_watcher watcher;
    void *watcher_context;
} group_link;

/* Waits until all ranks have joined. Close the link on failure too. */
WSYNC_MUST_USE wsync_status link_open(group_link *self, const settings *given, group_tuning tuning,
                                      wsync_error *error);

/* Tells the others that this rank is gone. */
void link_leave(group_link *self);
/* After leaving: waits up to `longest` for the others to be gone too. */
void link_linger(group_link *self, int64_t longest);
void link_close(group_link *self);

/* Gives every rank each rank's bytes, in `parts`, which are valid until the next exchange. */
WSYNC_MUST_USE wsync_status link_exchange(group_link *self, span own, wsync_error *error);

/* Fails this rank, unless it has failed already, and tells the others. Either way `error` becomes
 * the first failure, whose status this gives. */
wsync_status link_fail(group_link *self, wsync_error *error);

/* Gives this rank's failure, or one that another has reported. If `needs_all`, any rank's being
 * gone is a failure too. */
WSYNC_MUST_USE wsync_status link_check(group_link *self, bool needs_all, wsync_error *error);

/* For a wait that does not use the link: fails if this rank has failed or is cancelled. */
WSYNC_MUST_USE wsync_status link_check_wait(group_link *self, int64_t now, wsync_error *error);

/* A death is known to all ranks within two of these. */
int64_t link_ping_interval(const group_link *self);

/* Any thread. What the rank wrote to shared memory before it went is visible after this. */
static inline bool link_is_gone(const group_link *self, int32_t rank) {
    return atomic_load(&self->rank_slots[rank].state) != RANK_PRESENT;
}

/* Any thread. Whether to stop waiting for something that `rank` has not yet done. */
static inline bool link_is_hopeless(const group_link *self, int32_t rank) {
    return link_is_gone(self, rank) || atomic_load(&self->failed);
}

/* The failure of having waited for `rank`: because that is hopeless, or else for too long. */
wsync_status link_blame(group_link *self, int32_t rank, wsync_error *error);

/* Calls the watcher at once, and from then on. NULL stops the calls. */
void link_watch(group_link *self, link_watcher watcher, void *context);

/* Any thread, or a signal handler. */
void link_cancel(group_link *self);

#endif

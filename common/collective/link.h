/* A group's connections: every rank to rank 0, which passes on what they must all know.
 *
 * A rank is gone once it has failed, left or died. That alone fails nobody, since it may have done
 * its part of the call that the others are still in. A wait fails when a rank that it still needs
 * is gone, or any rank has failed. A progress thread exchanges these messages between calls. */
#ifndef COMMON_COLLECTIVE_LINK_H
#define COMMON_COLLECTIVE_LINK_H

#include "common/collective/link_deadline.h"
#include "common/collective/tuning.h"

/* Starts zeroed. */
typedef struct group_link {
    event_loop event_loop;
    rendezvous rendezvous;
    int32_t rank;
    int32_t ranks;
    span *parts; /* of the last exchange, by rank */
    link_protocol protocol;
    link_deadline deadline;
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
static inline int64_t link_ping_interval(const group_link *self) {
    return self->protocol.ping_interval;
}

/* Any thread. Makes the next pings say that this rank is at work; see link_deadline.h. */
static inline void link_note_work(group_link *self) {
    link_protocol_note_work(&self->protocol);
}

/* Before a call; see link_deadline_begin_wait. */
void link_begin_wait(group_link *self, bool awaits_arrival);

/* Any thread. What the rank wrote to shared memory before it went is visible after this. */
static inline bool link_is_gone(const group_link *self, int32_t rank) {
    return link_protocol_is_gone(&self->protocol, rank);
}

/* Any thread. Whether to stop waiting for something that `rank` has not yet done. */
static inline bool link_should_give_up_on(const group_link *self, int32_t rank) {
    return link_is_gone(self, rank) || atomic_load(&self->protocol.has_failure);
}

/* Writes why a wait for `rank` has failed: some rank is gone, or else the wait timed out. */
wsync_status link_explain_wait(group_link *self, int32_t rank, wsync_error *error);

/* Calls the monitor now, and from then on as link_monitor says. NULL stops the calls. */
void link_set_monitor(group_link *self, link_monitor monitor, void *context);

/* Any thread, or a signal handler. */
void link_cancel(group_link *self);

#endif

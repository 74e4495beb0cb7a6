/* Waits that have no fixed length, but last for as long as the other ranks are at work.
 *
 * A rank's pings say whether it has worked or waited since its last ping. Rank 0 gives up on any
 * rank that has done neither for twice `timeout`, and the others give up on rank 0 likewise. */
#ifndef COMMON_COLLECTIVE_LINK_DEADLINE_H
#define COMMON_COLLECTIVE_LINK_DEADLINE_H

#include "common/collective/link_protocol.h"

/* Starts zeroed, in which state it never ends a wait. Only for the caller's thread. */
typedef struct link_deadline {
    int64_t longest_idle;
    int64_t wait_began;
    bool awaits_arrival;
} link_deadline;

void link_deadline_enable(link_deadline *self, const link_protocol *protocol);

/* How long the other ranks were idle before now does not count. With `awaits_arrival` they may
 * also be busy outside the library for accept_timeout, as long as they ping. */
void link_deadline_begin_wait(link_deadline *self, bool awaits_arrival);

/* With the event loop's lock held, in every turn of a wait. */
WSYNC_MUST_USE wsync_status link_deadline_check(const link_deadline *self, link_protocol *protocol,
                                                int64_t now, wsync_error *error);

#endif

/* Waits that last for as long as the other ranks are at work.
 *
 * On a patient link a wait has no fixed length. A rank's pings say whether it has worked or waited
 * since the last. Rank 0 gives up on any rank that has done neither for twice `timeout`, and the
 * others on rank 0. */
#ifndef COMMON_COLLECTIVE_LINK_DEADLINE_H
#define COMMON_COLLECTIVE_LINK_DEADLINE_H

#include "common/collective/link.h"

/* Before the event loop starts. */
void link_make_patient(group_link *self);

/* Any thread. */
static inline void link_note_work(group_link *self) {
    atomic_store_explicit(&self->working, true, memory_order_relaxed);
}

/* Before a call: what the others did until now is not held against them. With `awaits_arrival` they
 * may be busy elsewhere for accept_timeout, as long as their processes run. */
void link_begin_wait(group_link *self, bool awaits_arrival);

/* With the lock held, in every turn of a wait. Does nothing unless the link is patient. */
WSYNC_MUST_USE wsync_status link_check_progress(group_link *self, int64_t now, wsync_error *error);

#endif

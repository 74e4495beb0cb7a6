/* What a link says and does on each message. Everything here needs the event loop's lock. */
#ifndef COMMON_COLLECTIVE_LINK_PROTOCOL_H
#define COMMON_COLLECTIVE_LINK_PROTOCOL_H

#include "common/collective/link.h"

event_loop_hooks link_hooks(group_link *self);

/* Sends this rank's part of an exchange to rank 0. */
WSYNC_MUST_USE wsync_status link_send_part(group_link *self, span part, wsync_error *error);
/* On rank 0, once it has every other part: makes `bundle` of them, and sends it to all. */
WSYNC_MUST_USE wsync_status link_send_bundle(group_link *self, span own, wsync_error *error);
/* Points `parts` into `bundle`. */
WSYNC_MUST_USE wsync_status link_open_bundle(group_link *self, wsync_error *error);

/* Both do nothing if this rank is gone already. */
void link_announce_leaving(group_link *self);
void link_announce_failure(group_link *self, const wsync_error *failure);

/* As link_blame. */
wsync_status link_explain(const group_link *self, int32_t rank, wsync_error *error);

#endif

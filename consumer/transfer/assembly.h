/* An update that is put together from pieces: from several ranks, or from one that is to send only
 * what this consumer wants. None of these is called with the event loop's lock held. */
#ifndef CONSUMER_TRANSFER_ASSEMBLY_H
#define CONSUMER_TRANSFER_ASSEMBLY_H

#include "consumer/transfer/reading.h"

/* Whether to ask for pieces. Where memory is shared, whole tensors that are left unread cost the
 * consumer nothing, and a ring of its own would. */
bool assembly_is_needed(const wsync_update *update, bool wants_shards, bool skips_tensors);

/* Finds a source for everything wanted, unless the last plan still holds. To apply, the wants are
 * the destinations of the binding, which must have been matched; otherwise the selected tensors. */
WSYNC_MUST_USE wsync_status assembly_plan(wsync_update *update, bool applies, wsync_error *error);

/* Chooses a route to each rank and accepts. Copies then go on `stream`. */
WSYNC_MUST_USE wsync_status assembly_accept(wsync_update *update, route_needs needs,
                                            wsync_stream stream, wsync_error *error);

/* A copy of one of the connection's pieces from its route, with no target yet. */
plan_copy assembly_copy_of(const wsync_update *update, const connection *from, uint32_t piece,
                           wsync_device device);

/* After the drain: compares what was received for each want with the ranks' digests. */
WSYNC_MUST_USE wsync_status assembly_check_digests(wsync_update *update, wsync_error *error);

void assembly_destroy(assembly *self);

#endif

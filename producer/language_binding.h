/* What the Python extension needs of a producer beyond the public calls: it refuses some publishes
 * before the library sees them, and its frameworks know when a tensor has been changed. */
#ifndef PRODUCER_LANGUAGE_BINDING_H
#define PRODUCER_LANGUAGE_BINDING_H

#include "common/base/memory.h"
#include "common/tensor/manifest.h"
#include "producer/send/terms.h"

/* How many publishes there have been. Any thread. */
uint64_t producer_revision(wsync_producer *producer);

/* After a publish that was called at that `revision` has failed, in the library or before it.
 * `names` are all that a partial one would have sent, and NULL if it was full or they are not
 * known. Any thread. */
void producer_note_failure(wsync_producer *producer, uint64_t revision, const char *const *names,
                           size_t count);

/* From now on a list of tensors counts only if `check` passes after they have been read: before
 * each commit is granted, and before a snapshot is kept. It runs on the publishing thread. */
void producer_set_read_check(wsync_producer *producer, read_check check);

/* Before a publish that waits, and whose tensors take a framework's collective calls, which a rank
 * could not leave: returns once every rank has called it. It fails on all if one declines or
 * publishes instead, or has not come within `accept_timeout`. */
WSYNC_MUST_USE wsync_status producer_meet_ranks(wsync_producer *producer, bool partial,
                                                wsync_error *error);

/* While this is set, a pattern of `fp8` or `keep_dtype` need not match a tensor of an update, since
 * the binding has checked it against a model of which that is only a part. Any thread. */
void producer_allow_unused_patterns(wsync_producer *producer, bool allows);

/* While this is set, a snapshot that is begun goes only to the consumers that the caller invites,
 * as snapshot/delivery.h describes. */
void producer_invite_to_snapshots(wsync_producer *producer, bool invites);
/* Any thread, after such a snapshot of that version: offers it once more. */
WSYNC_MUST_USE wsync_status producer_offer_again(wsync_producer *producer, int64_t version,
                                                 wsync_delivery **delivery, wsync_error *error);
/* For the thread that is inviting, and valid until it has finished: the update's tensors, whole and
 * as they are sent. NULL if there is no list. */
const manifest *producer_offered_tensors(wsync_producer *producer);

/* For the status of the consumers that are called ENGINE/PLACE. Any thread. */
WSYNC_MUST_USE wsync_status producer_note_pause(wsync_producer *producer, const char *engine,
                                                bool is_paused, wsync_error *error);

/* Appends what `weightsync status` would be told; see common/protocol/status.h. Any thread. */
WSYNC_MUST_USE wsync_status producer_describe(wsync_producer *producer, blob *encoded,
                                              wsync_error *error);

#endif

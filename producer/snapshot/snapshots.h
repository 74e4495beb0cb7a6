/* Publishing without waiting: copies the caller's tensors, and leaves their sending to a thread.
 * Only the caller's thread makes these calls.
 *
 * From snapshots_begin until snapshots_stop they are active. The thread then owns the producer's
 * resources and its send_state, and the caller has resources of its own. */
#ifndef PRODUCER_SNAPSHOT_SNAPSHOTS_H
#define PRODUCER_SNAPSHOT_SNAPSHOTS_H

#include "producer/snapshot/thread.h"
#include "producer/snapshot/writer.h"

/* Starts zeroed, but for its first three members. */
typedef struct snapshots {
    resources *own;
    const dtype_rules *rules;
    send_state *send;

    snapshot_thread *thread; /* NULL until the first snapshot */
    resources callers;       /* they have no channel */
    snapshot_writer writer;
    snapshot_key last_key;
    bool are_by_invitation; /* those that are begun from now on */
    bool are_active;
    bool is_adding;
    snapshot_job written;
} snapshots;

/* Those whose GPU and waiter the caller may use. */
static inline resources *snapshots_callers_resources(snapshots *self) {
    return self->are_active ? &self->callers : self->own;
}

/* Unless this fails, snapshots_copy or snapshots_start_adding must follow. */
WSYNC_MUST_USE wsync_status snapshots_begin(snapshots *self, const send_terms *terms,
                                            wsync_error *error);
/* Copies the list and submits it. If `failure` is one, the snapshot fails on all ranks. */
WSYNC_MUST_USE wsync_status snapshots_copy(snapshots *self, const tensor_list *list,
                                           const send_terms *terms, const wsync_error *failure,
                                           wsync_delivery **delivery, wsync_error *error);

WSYNC_MUST_USE wsync_status snapshots_start_adding(snapshots *self, wsync_error *error);
WSYNC_MUST_USE wsync_status snapshots_add(snapshots *self, const wsync_view *view,
                                          wsync_stream stream, wsync_error *error);
/* Submits what was written, or its failure. `delivery` is optional. */
wsync_status snapshots_finish(snapshots *self, wsync_delivery **delivery, wsync_error *error);
void snapshots_abort(snapshots *self, const char *reason);

/* Returns once every snapshot has its outcome, and none is being served. */
WSYNC_MUST_USE wsync_status snapshots_stop(snapshots *self, stop_reason reason, wsync_error *error);
/* Stops, and frees their memory. */
WSYNC_MUST_USE wsync_status snapshots_release(snapshots *self, wsync_error *error);
/* Delivers the last snapshot within `timeout` or gives it up. */
void snapshots_end(snapshots *self);
/* After that, once the routes are gone. */
void snapshots_destroy(snapshots *self);

#endif

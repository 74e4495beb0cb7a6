/* Copies the caller's tensors to one side of a snapshot store, on the caller's thread. */
#ifndef PRODUCER_SNAPSHOT_SNAPSHOT_H
#define PRODUCER_SNAPSHOT_SNAPSHOT_H

#include "common/copy/plan_runner.h"
#include "common/transport/resources.h"
#include "producer/snapshot/snapshot_store.h"
#include "producer/source.h"

typedef struct snapshot {
    resources *own;
    const narrowing *rule;
    snapshot_store snapshot_store;
    plan_runner plan_runner;

    manifest held; /* with the dtypes that the snapshot store has */
    snapshot_store_place *places;
    size_t place_capacity;
    uint64_t placed_source; /* whose tensors those are; 0 if they were added one at a time */
    kept_plan plans[SNAPSHOT_STORE_SIDES];

    bool is_described; /* nothing has been placed since `described` was compared */
    view_list described;
} snapshot;

/* `own` and `rule` must outlive it. Of the event loop it uses only the waiter. */
void snapshot_init(snapshot *self, resources *own, const narrowing *rule);
/* Frees everything, once no consumer maps it. It can be used again. */
void snapshot_release(snapshot *self);

/* Either copies a whole list, or begins and then adds each tensor. Copies may still be queued. */
WSYNC_MUST_USE wsync_status snapshot_copy(snapshot *self, snapshot_store_side side,
                                          const source *from, wsync_stream stream,
                                          wsync_error *error);
void snapshot_begin(snapshot *self);
WSYNC_MUST_USE wsync_status snapshot_add(snapshot *self, snapshot_store_side side,
                                         const wsync_view *view, wsync_stream stream,
                                         wsync_error *error);

/* Waits for the copies. If the front's tensors differ from those of the last snapshot that was
 * finished, it lists them in `fresh`, which is zeroed and has no ids. */
WSYNC_MUST_USE wsync_status snapshot_finish(snapshot *self, source *fresh, wsync_error *error);
/* In place of that, or after it has failed. */
void snapshot_abandon(snapshot *self);

#endif

/* Copies the caller's tensors to one side of the snapshot buffers, on the caller's thread. */
#ifndef PRODUCER_SNAPSHOT_WRITER_H
#define PRODUCER_SNAPSHOT_WRITER_H

#include "common/copy/plan_runner.h"
#include "common/transport/resources.h"
#include "producer/send/tensor_list.h"
#include "producer/snapshot/buffers.h"

typedef struct snapshot_writer {
    resources *own;
    const dtype_rules *rules;
    snapshot_buffers buffers;
    plan_runner runner;

    manifest held; /* with the dtypes that the buffers have */
    buffer_place *places;
    size_t place_capacity;
    uint64_t placed_list; /* the list that they are places of; 0 for tensors that were added */
    kept_plan plans[BUFFER_SIDES];

    bool is_described; /* nothing has been placed since `described` was compared */
    view_list described;
} snapshot_writer;

/* `own` and `rules` must outlive it. Of the event loop it uses only the waiter. */
void snapshot_writer_init(snapshot_writer *self, resources *own, const dtype_rules *rules);
/* Frees everything, once no consumer maps it. It can be used again. */
void snapshot_writer_release(snapshot_writer *self);

/* Either copies a whole list, or begins and then adds each tensor. Copies may still be queued. */
WSYNC_MUST_USE wsync_status snapshot_writer_copy(snapshot_writer *self, buffer_side side,
                                                 const tensor_list *from, wsync_stream stream,
                                                 wsync_error *error);
void snapshot_writer_begin(snapshot_writer *self);
WSYNC_MUST_USE wsync_status snapshot_writer_add(snapshot_writer *self, buffer_side side,
                                                const wsync_view *view, wsync_stream stream,
                                                wsync_error *error);

/* Waits for the copies. If the front's tensors differ from those of the last snapshot that was
 * finished, it lists them in `fresh`, which must be zeroed. */
WSYNC_MUST_USE wsync_status snapshot_writer_finish(snapshot_writer *self, tensor_list *fresh,
                                                   wsync_error *error);

#endif

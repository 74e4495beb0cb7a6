/* The memory of snapshots: a front copy, which is the one that is sent, and perhaps a back copy.
 *
 * It grows by segments, since an iterator's size is known only at its end. The same tensors in the
 * same order get the same places again. One thread at a time. */
#ifndef PRODUCER_SNAPSHOT_BUFFERS_H
#define PRODUCER_SNAPSHOT_BUFFERS_H

#include "common/memory/block.h"
#include "common/settings/settings.h"

typedef enum buffer_side {
    BUFFER_FRONT,
    BUFFER_BACK,
    BUFFER_SIDES
} buffer_side;

typedef struct buffer_segment {
    struct buffer_segment *next;
    wsync_device writer; /* the device of the tensors that go here */
    uint64_t size;
    uint64_t used;
    memory_block sides[BUFFER_SIDES]; /* on the writer, or on the host and pinned for it */
} buffer_segment;

/* Starts zeroed, apart from `values`. */
typedef struct snapshot_buffers {
    const settings *values;
    buffer_segment *first;
    uint64_t placed;
} snapshot_buffers;

typedef struct buffer_place {
    const buffer_segment *segment; /* NULL for no bytes */
    uint64_t offset;
} buffer_place;

/* The room that a tensor takes. */
uint64_t snapshot_buffers_room(uint64_t bytes);

/* Forgets every place, and keeps the memory. */
void snapshot_buffers_rewind(snapshot_buffers *self);
/* `foreseen` is the room that this tensor and all later ones of its device take; 0 if not known. */
WSYNC_MUST_USE wsync_status snapshot_buffers_find_place(snapshot_buffers *self, wsync_device writer,
                                                        uint64_t bytes, uint64_t foreseen,
                                                        buffer_place *place, wsync_error *error);

/* Moves the segments that hold nothing to another list, for when no consumer maps them. */
void snapshot_buffers_take_unused(snapshot_buffers *self, buffer_segment **unused);
/* Frees a list, and leaves it empty. */
void buffer_segments_free(buffer_segment **list);

/* Copies the back to the front, unless *stops becomes true first. Complete on return. */
WSYNC_MUST_USE wsync_status snapshot_buffers_copy_to_front(const snapshot_buffers *self,
                                                           wsync_stream stream,
                                                           const atomic_bool *stops, waiter *cancel,
                                                           wsync_error *error);

#endif

/* The memory of snapshots: a front copy, which is the one that is sent, and perhaps a back copy.
 *
 * It grows by segments, since an iterator's size is known only at its end. The same tensors in the
 * same order get the same places again. One thread at a time. */
#ifndef PRODUCER_SNAPSHOT_SNAPSHOT_STORE_H
#define PRODUCER_SNAPSHOT_SNAPSHOT_STORE_H

#include "common/device/device.h"
#include "common/settings/settings.h"

typedef enum snapshot_store_side {
    SNAPSHOT_STORE_FRONT,
    SNAPSHOT_STORE_BACK,
    SNAPSHOT_STORE_SIDES
} snapshot_store_side;

typedef struct snapshot_store_segment {
    struct snapshot_store_segment *next;
    wsync_device writer; /* the device of the tensors that go here */
    wsync_device device; /* the host's memory is pinned for a writer that is a GPU */
    uint64_t size;
    uint64_t used;
    char *memory[SNAPSHOT_STORE_SIDES];
    char *reached[SNAPSHOT_STORE_SIDES]; /* by the writer */
} snapshot_store_segment;

/* Starts zeroed, apart from `values`. */
typedef struct snapshot_store {
    const settings *values;
    snapshot_store_segment *first;
    uint64_t placed;
} snapshot_store;

typedef struct snapshot_store_place {
    const snapshot_store_segment *segment; /* NULL for no bytes */
    uint64_t offset;
} snapshot_store_place;

/* The room that a tensor takes. */
uint64_t snapshot_store_room(uint64_t bytes);

/* Forgets every place, and keeps the memory. */
void snapshot_store_rewind(snapshot_store *self);
/* `foreseen` is the room of this tensor and of all from its device that follow; 0 if not known. */
WSYNC_MUST_USE wsync_status snapshot_store_find_place(snapshot_store *self, wsync_device writer,
                                                      uint64_t bytes, uint64_t foreseen,
                                                      snapshot_store_place *place,
                                                      wsync_error *error);

/* Moves the segments that hold nothing to another list, for when no consumer maps them. */
void snapshot_store_retire(snapshot_store *self, snapshot_store_segment **retired);
/* Frees a list, and leaves it empty. */
void snapshot_store_free(snapshot_store_segment **list);

/* Copies the back to the front, unless *is_dropped becomes true first. Complete on return. */
WSYNC_MUST_USE wsync_status snapshot_store_copy_to_front(const snapshot_store *self,
                                                         wsync_stream stream,
                                                         const atomic_bool *is_dropped,
                                                         waiter *cancel, wsync_error *error);

#endif

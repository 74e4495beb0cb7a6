/* What became of each tensor of the version that a consumer holds.
 *
 * A partial update may count only if every tensor that it leaves out will then hold what the
 * trainer last had. The state machine checks that the consumer has missed no change to them. This
 * checks the rest: that each was taken, is still in the memory that is bound now, is not changed in
 * the trainer under a tied name, and is not overwritten here under another. */
#ifndef CONSUMER_OUTPUT_HELD_TENSORS_H
#define CONSUMER_OUTPUT_HELD_TENSORS_H

#include "consumer/input/input.h"
#include "consumer/output/target.h"

/* Of the destinations that have one name: sums that do not depend on their order. */
typedef struct view_hashes {
    uint64_t form;  /* of their dtypes and regions */
    uint64_t place; /* of their addresses and strides */
} view_hashes;

typedef struct held_tensor {
    uint32_t tie;  /* one of the names that the producer has sent as tied to it, or itself */
    bool is_split; /* on the `tie`: its names have since been sent separately, so may be tied no
                      more */
    bool is_late;  /* on the `tie`: it was a partial update that tied them */
    bool has_bytes;
    bool is_taken;
    bool is_aliased;    /* another name had the same destination */
    bool is_overlapped; /* or one that may overlap it */
    bool has_digest;
    uint64_t digest;
    view_hashes hashes;
    uint64_t bind; /* the target's `binds` when its destinations were last known to hold it */

    /* In the update at hand; NO_TENSOR for none. */
    uint32_t sent_as;
    uint32_t tie_sent_as; /* of a `tie`: the original of any of its names */
    uint32_t destination; /* its first, if the update writes it */
} held_tensor;

/* What recording an update depends on. */
typedef struct held_basis {
    uint64_t manifest; /* 0 for none */
    uint64_t target;
    uint64_t binds; /* only for a partial update */
    uint64_t applies;
    uint64_t partial;
} held_basis;

/* Starts zeroed. */
typedef struct held_tensors {
    manifest names; /* of the last full update, and of the partial ones since */
    held_tensor *rows;
    size_t capacity;
    held_basis recorded; /* an update with the same needs only its digests noted */
} held_tensors;

/* An update, as these calls need it. */
typedef struct held_update {
    held_tensors *held;
    const input *from;
    target *into;
    bool applies;
    bool fills_spare; /* a spare copy knows for itself what it holds */
} held_update;

/* Before a partial update is applied: if destinations have been bound since the tensors that it may
 * leave out were written, finds out whether they hold those, by rereading them. */
WSYNC_MUST_USE wsync_status held_tensors_confirm(const held_update *update, wsync_stream stream,
                                                 wsync_error *error);
/* Once all the tensors of a partial update are known, and matched if it is applied. */
WSYNC_MUST_USE wsync_status held_tensors_check(const held_update *update, wsync_error *error);
/* The update has passed that, if it is partial, and has been read to its end. */
WSYNC_MUST_USE wsync_status held_tensors_record(const held_update *update, wsync_error *error);
/* After that, for a tensor of the update that was loaded whole. */
void held_tensors_note_digest(const held_update *update, uint32_t tensor, uint64_t digest);

void held_tensors_destroy(held_tensors *self);

#endif

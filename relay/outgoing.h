/* Tensors of the relay's spare copy as it sends them on, each with the trainer's digest. Only the
 * relay's thread uses it. */
#ifndef RELAY_OUTGOING_H
#define RELAY_OUTGOING_H

#include "consumer/atomic/spare_writer.h"
#include "producer/forwarding.h"

/* Starts zeroed, but for its writer, which must outlive it. */
typedef struct outgoing {
    spare_writer *writer;
    view_list tensors;
    uint64_t *digests;
    size_t capacity;
    bool is_disjoint;
} outgoing;

void outgoing_destroy(outgoing *self);

/* Makes it these tensors, with their ties. All must have their places in the spare. */
WSYNC_MUST_USE wsync_status outgoing_list(outgoing *self, const manifest *tensors, bool is_disjoint,
                                          wsync_error *error);
/* Once they have been received. */
WSYNC_MUST_USE wsync_status outgoing_note_digests(outgoing *self, wsync_error *error);

/* Valid until the next outgoing_list. It has no policy and no deadline yet. */
forwarded outgoing_as_forwarded(outgoing *self);

#endif

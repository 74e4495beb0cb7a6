/* The last payload that a packer sent, which the next one is compared with, chunk by chunk.
 *
 * On the host, a chunk is compared once it is complete in the packer's ring. On a GPU, the packer
 * packs into one slot there instead, and only what changed reaches the ring. Either way the base
 * takes each chunk's new bytes as it goes, so from the first chunk to the last it holds no whole
 * update. */
#ifndef PRODUCER_SEND_DELTA_BASE_H
#define PRODUCER_SEND_DELTA_BASE_H

#include "common/copy/plan_runner.h"
#include "common/transport/sender_receiver.h"
#include "producer/machine/machine.h"

typedef struct delta_base delta_base;

/* `ring` and `runner` are the packer's, and must outlive it. */
WSYNC_MUST_USE wsync_status delta_base_create(delta_base **self, chunk_ring *ring,
                                              plan_runner *runner, wsync_device place,
                                              wsync_error *error);
/* After the device has finished. Takes NULL. */
void delta_base_destroy(delta_base *self);

/* Those whose payload it holds. */
const update_range *delta_base_updates(const delta_base *self);
/* Where the packer must pack. */
chunk_ring *delta_base_pack_target(delta_base *self);

typedef struct delta_base_terms {
    update_range updates;    /* that have the new contents; the last is the one being sent */
    const manifest *payload; /* it may still grow */
    bool makes_deltas;       /* some reader holds the base */
    bool keeps_chunks;       /* some reader needs each chunk whole in the ring */
} delta_base_terms;
void delta_base_start(delta_base *self, delta_base_terms terms);

/* For each chunk in turn, once its packing is queued and before its fence is set. */
WSYNC_MUST_USE wsync_status delta_base_close_chunk(delta_base *self, uint64_t chunk,
                                                   wsync_error *error);
/* For each chunk in turn, once that fence has passed: gives its delta, which is valid until the
 * slot is used again. The size is 0 if none is worth sending. Then, or with `keeps_chunks`, the
 * chunk is whole in the ring on return. */
WSYNC_MUST_USE wsync_status delta_base_encode(delta_base *self, uint64_t chunk,
                                              outgoing_chunk *delta, wsync_error *error);
/* After the last. */
WSYNC_MUST_USE wsync_status delta_base_finish(delta_base *self, wsync_error *error);

/* What a reader that holds the base is sent for the first `chunks`. */
uint64_t delta_base_bytes_in(const delta_base *self, uint64_t chunks);
/* Static text if chunks have been encoded but none had a delta; otherwise NULL. */
const char *delta_base_why_whole(const delta_base *self);

#endif

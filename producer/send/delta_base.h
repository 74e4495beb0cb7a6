/* The last stream that a lane sent, which the next one is compared with, chunk by chunk.
 *
 * On the host, a chunk is compared once it is complete in the lane's ring. On a GPU, the lane packs
 * into one slot there instead, and only what changed reaches the ring. Either way the base takes
 * each chunk's new bytes as it goes, so it is no update's from the first chunk until the last. */
#ifndef PRODUCER_SEND_DELTA_BASE_H
#define PRODUCER_SEND_DELTA_BASE_H

#include "common/copy/plan_runner.h"
#include "common/transport/sender_receiver.h"

typedef struct delta_base delta_base;

/* `ring` and `packer` are the lane's, and must outlive it. */
WSYNC_MUST_USE wsync_status delta_base_create(delta_base **self, chunk_ring *ring,
                                              plan_runner *packer, wsync_device place,
                                              wsync_error *error);
/* After the device has finished. Takes NULL. */
void delta_base_destroy(delta_base *self);

bool delta_base_is_empty(const delta_base *self);
/* Whether its stream is that of this update. */
bool delta_base_holds(const delta_base *self, uint64_t update);
/* Where the lane must pack. */
chunk_ring *delta_base_pack_target(delta_base *self);

typedef struct delta_base_terms {
    uint64_t first_update; /* every update from this one to `update` has the same contents */
    uint64_t update;
    const manifest *stream; /* it may still grow */
    bool makes_patches;     /* some reader holds the base */
    bool keeps_chunks;      /* some reader needs each chunk whole in the ring */
} delta_base_terms;
void delta_base_start(delta_base *self, delta_base_terms terms);

/* For each chunk in turn, once its packing is queued and before its mark is set. */
WSYNC_MUST_USE wsync_status delta_base_seal(delta_base *self, uint64_t chunk, wsync_error *error);
/* For each chunk in turn, once that mark has passed: makes its patch, if one is worth sending.
 * Otherwise, or with `keeps_chunks`, the chunk is whole in the ring on return. */
WSYNC_MUST_USE wsync_status delta_base_take(delta_base *self, uint64_t chunk, wsync_error *error);
/* After the last. */
WSYNC_MUST_USE wsync_status delta_base_finish(delta_base *self, wsync_error *error);

/* Of a chunk that has been taken, until its slot is used again. The size is 0 if it has none. */
outgoing_chunk delta_base_patch(const delta_base *self, uint64_t chunk);
/* What a reader that holds the base is sent for the first `chunks`. */
uint64_t delta_base_bytes_in(const delta_base *self, uint64_t chunks);
/* Static text if chunks have been taken but none had a patch; otherwise NULL. */
const char *delta_base_why_whole(const delta_base *self);

#endif

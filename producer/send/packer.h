/* Packs one payload into one ring: the whole update, or the pieces that some consumers want. If its
 * consumers map the tensors themselves there is no ring, and the one chunk needs no packing. */
#ifndef PRODUCER_SEND_PACKER_H
#define PRODUCER_SEND_PACKER_H

#include "common/shard/piece_list.h"
#include "common/transport/route.h"
#include "producer/send/delta_base.h"
#include "producer/send/tensor_list.h"

/* What packers can read of an update so far. */
typedef struct pack_source {
    const tensor_list *list;
    const scale_tables *scales;
    uint32_t entries; /* of the list, from its start */
    uint64_t bytes;   /* of the list's payload; only a whole payload can end inside an entry */
    bool is_complete; /* nothing more will come, and consumers may commit once they have it all */
    chunk_fences
        written; /* fence 0 follows the caller's writes, for consumers that map the tensors */
} pack_source;

/* Starts zeroed, but for its runner. */
typedef struct packer {
    transport_kind kind;
    route route;
    blob ticket;
    bool is_writable; /* as its route was requested */
    bool was_read;    /* in any update */

    blob wants; /* `pieces` as consumers ask for them; empty if it packs the whole payload */
    piece_list pieces;
    uint64_t manifest_id;    /* that they are pieces of */
    uint32_t *oldest_needed; /* for each piece: the lowest entry that it or a later piece reads */
    size_t needed_capacity;

    plan_runner runner;
    chunk_fences fences;
    kept_plan plan;
    uint64_t planned_list;
    scale_tables planned_scales;
    delta_base *delta_base; /* NULL unless it sends deltas */

    /* In the present update. */
    bool has_readers;
    bool has_digests;
    size_t readable_pieces;
    uint64_t readable; /* bytes of its payload, like the next */
    uint64_t packed;
    size_t cursor;       /* the first entry of its payload that is not all packed */
    uint64_t closed;     /* chunks whose copies are all queued, each followed by a fence */
    uint64_t acked;      /* chunks that every reader had acked, when last looked at */
    bool is_finished;    /* no chunk follows, and one more fence follows the digests */
    size_t entries_sent; /* bytes of a growing list's encoding that its readers have had */
    int64_t announced_at;
} packer;

/* Makes it pack what `wants` asks of the list. They are not trusted, and may be empty. */
WSYNC_MUST_USE wsync_status packer_assign(packer *self, transport_kind kind,
                                          const tensor_list *list, span wants, wsync_error *error);
/* Frees its memory; it can be assigned again. Consumers must have unmapped it. */
void packer_release(packer *self);

static inline const manifest *packer_payload(const packer *self, const tensor_list *list) {
    return self->wants.size > 0 ? &self->pieces.pieces : &list->sent;
}

/* For each update in which it has readers. */
void packer_start(packer *self, const tensor_list *list, bool wants_digests);
/* Whenever the source has grown. Further copies go on `stream`. */
WSYNC_MUST_USE wsync_status packer_prepare(packer *self, const pack_source *source,
                                           wsync_device gpu, wsync_stream stream,
                                           wsync_error *error);

static inline bool packer_is_behind(const packer *self) {
    return self->packed < self->readable;
}

static inline bool packer_can_advance(const packer *self, const pack_source *source) {
    return packer_is_behind(self) ? self->closed - self->acked < self->route.ring->slots
                                  : source->is_complete && !self->is_finished;
}

/* Packs what it can into one chunk, and closes that if it is full or the last. */
WSYNC_MUST_USE wsync_status packer_advance(packer *self, const pack_source *source,
                                           wsync_error *error);

/* Whether a closed chunk is complete in its slot. The one after the last stands for the digests. */
WSYNC_MUST_USE wsync_status packer_is_ready(const packer *self, const pack_source *source,
                                            uint64_t chunk, bool *is_ready, wsync_error *error);
span packer_digests(packer *self);

#endif

/* One route on the producer, and the packing into it of an update or of some pieces of one. */
#ifndef PRODUCER_SEND_LANE_H
#define PRODUCER_SEND_LANE_H

#include "common/copy/plan_runner.h"
#include "common/shard/source_choice.h"
#include "common/transport/route.h"
#include "producer/send/delta_base.h"
#include "producer/source.h"

typedef struct lane {
    transport_kind kind;
    route route;
    blob ticket;
    bool was_read; /* in any update */

    blob wants; /* as consumers ask for `pieces`; empty if it carries the whole stream */
    piece_list pieces;
    uint64_t manifest_id; /* that they are pieces of */

    plan_runner plan_runner;
    chunk_fences marks;
    kept_plan plan;
    uint64_t planned_source;
    delta_base *delta_base; /* NULL unless it sends deltas */

    /* In the current update. */
    bool has_readers;
    bool has_digests;
    uint64_t acked;  /* by every reader, when last looked at */
    uint64_t sealed; /* chunks whose packing is all queued; the plan runner's marks follow them */
    bool is_closed;  /* no chunk will follow */
    uint64_t last_mark;  /* once it is closed */
    size_t entries_sent; /* bytes of the list of added tensors */
} lane;

/* Frees its memory; it can be served again. Consumers must have unmapped it. */
void lane_release(lane *self);

/* For every update, once `has_readers` is known. */
void lane_start(lane *self, bool has_digests);

static inline bool lane_has_free_slot(const lane *self) {
    return self->sealed - self->acked < self->route.ring->slots;
}

/* Builds the plan for the source, unless it has it. */
WSYNC_MUST_USE wsync_status lane_plan(lane *self, const source *from, wsync_error *error);
/* Packs and seals the next chunk by that plan. Its slot must be free. */
WSYNC_MUST_USE wsync_status lane_replay(lane *self, wsync_error *error);

/* Packs a part of one tensor into the next chunk, whose slot must be free. `scales` is the address
 * of its scales, if it is quantised. */
WSYNC_MUST_USE wsync_status lane_pack(lane *self, const manifest *tensors, uint32_t tensor,
                                      const wsync_view *view, uint64_t scales, byte_range part,
                                      wsync_error *error);
WSYNC_MUST_USE wsync_status lane_seal(lane *self, wsync_error *error);

/* After the last chunk is sealed. */
WSYNC_MUST_USE wsync_status lane_close(lane *self, const manifest *tensors, wsync_error *error);
/* Once its last mark has passed. */
span lane_digests(lane *self);

#endif

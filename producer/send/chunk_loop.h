/* The second part of a round: has the packers fill their rings, announces each chunk once it is
 * complete, and waits for slots and outcomes. The event loop's lock is not held. */
#ifndef PRODUCER_SEND_CHUNK_LOOP_H
#define PRODUCER_SEND_CHUNK_LOOP_H

#include "common/base/progress_log.h"
#include "producer/ranks/rank_update.h"
#include "producer/send/fallback_sender.h"
#include "producer/send/terms.h"

typedef struct chunk_loop {
    resources *own;
    producer_machine *machine;
    route_table *routes;
    rank_update *ranks;
    const pack_source *source;
    fallback_sender fallback;

    read_check read_check;
    int64_t advanced_at; /* since when it has waited for nothing but the GPU */
    int64_t turned_at;
    progress_log progress;

    /* In the present publish. Its owner zeroes them, and frees `sent`. */
    int64_t planning;
    blob sent; /* consumer_bytes */
} chunk_loop;

/* After the offer. Every update from `first_update` on has had the same contents. */
WSYNC_MUST_USE wsync_status chunk_loop_start(chunk_loop *self, read_check check,
                                             uint64_t first_update, wsync_error *error);

bool chunk_loop_has_readers(const chunk_loop *self);
/* Whether any of them reads a ring. */
bool chunk_loop_packs(const chunk_loop *self);
/* The lowest entry of the source that some pieces have yet to be packed from, or NO_TENSOR. */
uint32_t chunk_loop_oldest_needed(const chunk_loop *self);

/* A wait for slots ends once the full rings have been left unread for `duration`, counted from
 * `since` at the earliest. With a `since`, a reader that is not at work is waited for four times as
 * long, since it is stuck rather than reading another rank. Zeroed, it lasts until the readers ack
 * or are dropped. */
typedef struct slot_wait {
    int64_t duration;
    int64_t since;
} slot_wait;

/* Queues the packing of all that the source has, on `stream`. If the source is complete, it returns
 * only once every consumer has its outcome. */
WSYNC_MUST_USE wsync_status chunk_loop_pack(chunk_loop *self, wsync_stream stream,
                                            slot_wait wait_limit, wsync_error *error);
/* Returns once all that the source has is packed, and every closed chunk is announced. */
WSYNC_MUST_USE wsync_status chunk_loop_flush(chunk_loop *self, wsync_error *error);
/* Does what is due, without waiting. It costs next to nothing when called often. */
WSYNC_MUST_USE wsync_status chunk_loop_poll(chunk_loop *self, wsync_error *error);

/* After an offer. Aborts the update if `failure` is one. Afterwards no consumer is in the update,
 * no packing is queued, and `sent` has this round's consumers. Gives the bytes on the wire. */
uint64_t chunk_loop_stop(chunk_loop *self, const wsync_error *failure);

#endif

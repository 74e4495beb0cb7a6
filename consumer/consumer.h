/* The consumer's driver: what its files share. */
#ifndef CONSUMER_CONSUMER_H
#define CONSUMER_CONSUMER_H

#include <weightsync/weightsync.h>

#include "common/transport/mover.h"
#include "consumer/binding.h"
#include "consumer/routes.h"
#include "consumer/scratch.h"

typedef enum update_stage {
    UPDATE_OVER, /* committed or failed, and nothing of it is still running */
    UPDATE_UNREAD,
    UPDATE_READING,
    UPDATE_READ /* begun and read to its end; it waits for the caller's commit */
} update_stage;

struct wsync_update {
    wsync_consumer *consumer;
    offer offer;
    const manifest *tensors;
    update_stage stage;
    bool is_begun;
    bool is_touched;
    wsync_error failure;

    route *route;
    bool has_digests;
    uint64_t started;  /* chunks */
    uint64_t marked;   /* chunks whose reads are all queued */
    uint64_t position; /* in the stream, after the chunks started */
    int64_t marked_at;
};

/* What a match and a plan for apply were made from. */
typedef struct apply_basis {
    uint64_t manifest;
    uint64_t wishes;
    uint64_t partial;
    uint64_t chunk_bytes;
    uint64_t direct_opening;
    uint64_t transport;
} apply_basis;

/* The state of a load between batches. */
typedef struct loading {
    wsync_load_options options;
    wsync_device device;
    size_t placed;    /* tensors whose holder has been reached */
    size_t handed;    /* tensors that a batch has passed */
    uint64_t reached; /* in the stream */
    bool holds_chunk;
    struct home *homes; /* for each tensor */
    size_t home_count;
    size_t home_capacity;
    size_t cursor;
    wsync_view *views;
    size_t view_capacity;
    wsync_batch batch;
    scratch scratch;
} loading;

struct wsync_consumer {
    party party;
    consumer_machine machine; /* under the pump's lock */
    route_set routes;
    mover mover;
    const char *transport;

    manifest listed; /* the last that came with an offer */
    uint64_t listed_epoch;
    uint64_t listed_id;
    uint64_t listings; /* how many there have been */
    manifest streamed;
    blob encoded; /* entries on their way out of the machine */

    name_filter selection;
    binding binding;
    uint64_t wishes; /* rises when either changes */
    apply_basis matched;
    apply_basis planned;
    kept_plan apply_plan;
    kept_plan verify_plan;

    loading load;
    wsync_update update;
};

/* Fails after a fork, and between the batches of an update. */
WSYNC_MUST_USE wsync_status consumer_check_idle(const wsync_consumer *self, wsync_error *error);

/* wsync_consumer_verify, without making the consumer dirty. */
WSYNC_MUST_USE wsync_status consumer_reread(wsync_consumer *self, wsync_stream stream,
                                            void (*differs)(void *context, const char *name),
                                            void *context, wsync_error *error);

void loading_destroy(loading *self);

#endif

/* The consumer's driver: what its files share. */
#ifndef CONSUMER_CONSUMER_H
#define CONSUMER_CONSUMER_H

#include <weightsync/weightsync.h>

#include "consumer/input/connection_set.h"
#include "consumer/language_binding.h"
#include "consumer/output/binding.h"
#include "consumer/output/held_tensors.h"
#include "consumer/output/scratch.h"
#include "consumer/transfer/patching.h"

typedef enum update_stage {
    UPDATE_OVER, /* committed or failed, and nothing of it is still running */
    UPDATE_UNREAD,
    UPDATE_READING,
    UPDATE_READ /* begun or held, and read to its end; it waits for the caller's commit */
} update_stage;

struct wsync_update {
    wsync_consumer *consumer;
    offer offer;
    const manifest *tensors;
    uint64_t listing; /* without a manifest: 0 until it has been asked for */
    update_stage stage;
    bool is_begun;
    bool is_held;
    bool is_touched;
    wsync_error failure;

    connection *lead;
    bool applies;
    write_hook hook;
    bool is_reread; /* the destinations, before asking for a delta */
    bool is_assembled;
    bool has_digests;
    uint32_t digest_base; /* how many of the plan runner's digests are of destinations */
    uint64_t received;    /* bytes of the chunks started */
    size_t turn;          /* among the connections */
};

/* What a match and a plan for apply were made from. */
typedef struct apply_basis {
    uint64_t manifest;
    uint64_t binding_generation;
    uint64_t partial;
    uint64_t route;
} apply_basis;

/* A destination, or a tensor to load. Those that take the same bytes, as tied names do, share one
 * want. */
typedef struct use {
    uint32_t tensor;
    uint32_t destination; /* if it is applied */
    uint32_t want;
    uint32_t next; /* with the same want: from the first to the last and back, then NO_TENSOR */
} use;

/* What is wanted of an update in pieces, and who sends each. Starts zeroed. */
typedef struct assembly {
    shard_map holders;
    want *wants;
    uint32_t *first_uses; /* for each want */
    size_t count;
    size_t want_capacity;
    size_t first_capacity;
    use *uses; /* in the producer's order */
    size_t use_count;
    size_t use_capacity;
    source_choice sourced;
    blob sources; /* a bit for each rank that is read */
    uint64_t bytes;

    uint64_t plans;   /* how many there have been */
    uint64_t listing; /* that the last was made from, like the next two; 0 if it failed */
    uint64_t binding_generation;
    bool applies;
} assembly;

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
    char **places; /* in a load of pieces, for each use */
    size_t place_capacity;
    wsync_view *views;
    size_t view_capacity;
    wsync_batch batch;
    scratch scratch;
} loading;

typedef struct atomic_side atomic_side;

struct wsync_consumer {
    atomic_side *atomic; /* NULL unless it reads from a spare copy */
    resources resources;
    connection_set connections;
    consumer_machine *machine; /* rank 0's, under the event loop's lock */
    plan_runner plan_runner;
    const char *transport;

    manifest listed; /* the last that came with an offer, unless that was a shard map */
    uint64_t listed_epoch;
    uint64_t listed_id;
    uint64_t listings; /* how many there have been */
    manifest streamed;
    manifest arrived;  /* the last of those that was given a listing */
    uint64_t arrivals; /* how many different ones there have been */
    blob encoded;      /* entries on their way out of the machine */

    name_filter selection;
    binding binding;
    uint64_t binding_generation; /* rises when either changes */
    uint64_t binds; /* and this with every bind, since new memory may have the old addresses */
    held_tensors held;
    apply_basis matched;
    apply_basis planned;
    kept_plan apply_plan;
    kept_plan verify_plan;

    assembly assembly;
    patching patching;
    loading load;
    wsync_update update;
};

/* With an `observer`, which replaces the settings', it writes in place whatever `apply` says. */
WSYNC_MUST_USE wsync_status consumer_open_inner(const wsync_settings *chosen,
                                                wsync_observer observer, void *context,
                                                wsync_consumer **consumer, wsync_error *error);

/* Fails after a fork, and between the batches of an update. */
WSYNC_MUST_USE wsync_status consumer_check_idle(const wsync_consumer *self, wsync_error *error);

/* Without the lock: what it holds was found to be wrong. */
void consumer_mark_dirty(wsync_consumer *self);

/* Rereads the destinations. The plan runner's digest number i is then that of holder i. */
WSYNC_MUST_USE wsync_status consumer_take_digests(wsync_consumer *self, wsync_stream stream,
                                                  wsync_error *error);

/* wsync_consumer_verify, without making the consumer dirty. */
WSYNC_MUST_USE wsync_status consumer_reread(wsync_consumer *self, wsync_stream stream,
                                            void (*differs)(void *context, const char *name),
                                            void *context, wsync_error *error);

#endif

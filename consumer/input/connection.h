/* A consumer's dealings with one rank of the producer: the state machine, the routes, and how far
 * its chunks have been read. The event loop's lock is held, unless noted. */
#ifndef CONSUMER_INPUT_CONNECTION_H
#define CONSUMER_INPUT_CONNECTION_H

#include "common/copy/plan_runner.h"
#include "common/shard/source_choice.h"
#include "consumer/input/routes.h"

/* How far the current update has come. */
typedef struct connection_progress {
    route *route;
    const manifest *stream; /* that the chunks are cut from */
    uint64_t expected;      /* chunks that the receiver has been told of */
    uint64_t ready;         /* that are announced, and have arrived */
    uint64_t started;
    uint64_t marked;   /* whose reads are all queued */
    uint64_t position; /* in the stream, after the chunks started */
    int64_t marked_at;
    bool is_ended; /* the caller has been given the end */
    size_t delta_cursor;

    /* For a load of pieces. */
    size_t next_piece; /* the first of a later batch */
    size_t cursor;
    uint64_t reached; /* in the pieces' stream */
} connection_progress;

/* What the destinations were last written from. */
typedef struct connection_history {
    uint64_t epoch;
    uint64_t update;
    uint64_t generation;
} connection_history;

/* What an accept says of deltas. */
typedef struct connection_claim {
    uint64_t base;
    const char *why_full;
} connection_claim;

typedef struct connection {
    resources *resources;
    size_t rank;
    consumer_machine machine;
    route_set routes;
    chunk_fences marks;

    bool is_in_update; /* on a rank above 0: its offer was taken, and its end not yet seen */
    bool is_receiving; /* between its receiver's start and stop */
    connection_progress at;
    connection_history applied;
    connection_claim claim;

    /* What the consumer wants of this rank, if it asks for pieces. */
    const piece_list *pieces;
    blob wants;
    manifest holdings; /* the rank's own manifest, where cuda-direct may need it */
    kept_plan plan;
    uint64_t planned_route;
    bool planned_digests; /* another connection's route may call for them */
} connection;

/* Without the lock. NULL if memory runs out. */
connection *connection_create(resources *own, uint64_t consumer, size_t rank, const char *endpoint);
/* Without the lock, once nothing else can reach it. */
void connection_destroy(connection *self);

void connection_receive(connection *self, const message *received, int64_t now);
/* Stops the receiver if the update is over. */
void connection_review(connection *self);

/* Without the lock. `bytes` is how much it will read; `sources` is for rank 0 of several. */
WSYNC_MUST_USE wsync_status connection_accept(connection *self, uint64_t bytes, span sources,
                                              wsync_error *error);

/* Without the lock, once the device has finished with the route. */
void connection_let_go(connection *self);

/* Acks what the device has read, and sees what has arrived. */
WSYNC_MUST_USE wsync_status connection_tend(connection *self, int64_t now, wsync_error *error);
/* Whether a chunk, or the end, can be taken. */
bool connection_has_news(const connection *self);

/* Without the lock: of the chunk last started, until it is acked; 0 if it came whole. */
static inline uint64_t connection_patch_bytes(const connection *self) {
    return self->machine.delta_sizes[(self->at.started - 1) % SETTINGS_MAX_SLOTS];
}

static inline bool connection_is_all_acked(const connection *self) {
    return self->machine.acked == self->at.marked;
}

/* Without the lock: starts the next chunk, which was announced with `size`; 0 stands for the
 * end. */
WSYNC_MUST_USE wsync_status connection_start_chunk(connection *self, uint64_t size,
                                                   byte_range *range, wsync_error *error);

#endif

/* A consumer's connection to one rank of the producer: the state machine, the routes, and how far
 * that rank's chunks have been read. The event loop's lock is held, unless noted. */
#ifndef CONSUMER_INPUT_CONNECTION_H
#define CONSUMER_INPUT_CONNECTION_H

#include "consumer/input/input.h"
#include "consumer/input/routes.h"

/* How far the current update has come, in chunks. */
typedef struct connection_progress {
    const manifest *payload; /* that the chunks are cut from */
    uint64_t expected;       /* that the receiver has been told of */
    uint64_t ready;          /* that are announced, and have arrived */
    uint64_t started;
    uint64_t released;       /* whose reads are all queued */
    uint64_t position;       /* in bytes, after the chunks started */
    int64_t device_moved_at; /* when the oldest released chunk began to wait for the device */
    bool is_ended;           /* the caller has been given the end */
} connection_progress;

/* The update that was last applied to the destinations, and its route. */
typedef struct applied_update {
    uint64_t epoch;
    uint64_t update;
    uint64_t generation;
} applied_update;

typedef struct connection {
    resources *resources;
    consumer_machine machine;
    route_set routes;
    route *route;      /* of the current update */
    bool is_receiving; /* between its receiver's start and stop */
    connection_progress at;
    chunk_fences fences;
    applied_update applied;
} connection;

/* Without the lock. NULL if memory runs out. */
connection *connection_create(resources *own, uint64_t consumer, size_t rank, channel_peer socket,
                              const char *endpoint);
/* Without the lock, once nothing else can reach it. */
void connection_destroy(connection *self);
/* Without the lock, between updates: frees the memory that is the consumer's own. */
void connection_free_memory(connection *self);

void connection_receive(connection *self, const message *received, int64_t now);
/* Stops the receiver if the update is over, or if its transport has failed. */
void connection_review(connection *self);

/* The next two are called in turn, without the lock. `held` is that rank's own manifest. */
WSYNC_MUST_USE wsync_status connection_choose_route(connection *self, route_needs needs,
                                                    const manifest *held, wsync_error *error);
/* Asks for a delta if the output can take one. Of the `terms`, the caller gives `bytes` and
 * `sources`. */
WSYNC_MUST_USE wsync_status connection_accept(connection *self, const manifest *payload,
                                              const input_needs *needs, acceptance terms,
                                              wsync_error *error);

/* Acks what the device has read, and sees what has arrived. */
WSYNC_MUST_USE wsync_status connection_advance(connection *self, int64_t now, wsync_error *error);
static inline bool connection_must_fall_back(const connection *self) {
    return self->machine.phase == CONSUMER_READING && self->machine.fallback == FALLBACK_DUE;
}
/* Then, on the caller's thread: goes on by TRANSPORT_FALLBACK. It lets go of the lock meanwhile. */
WSYNC_MUST_USE wsync_status connection_fall_back(connection *self, wsync_error *error);
/* That now carries the chunks. The caller's thread needs no lock for it. */
transport_kind connection_transport(const connection *self);
/* Whether a chunk, or the end, can be started. */
bool connection_has_chunk(const connection *self);
/* That chunk's announced size; 0 for the end. */
uint64_t connection_chunk_size(const connection *self);
/* Without the lock. */
WSYNC_MUST_USE wsync_status connection_start_chunk(connection *self, uint64_t size,
                                                   input_chunk *chunk, wsync_error *error);
/* Without the lock: it is acked once the work that is now queued on the runner has finished. */
WSYNC_MUST_USE wsync_status connection_release_chunk(connection *self, plan_runner *runner,
                                                     wsync_error *error);

static inline bool connection_is_all_acked(const connection *self) {
    return self->machine.acked == self->at.released;
}

/* Without the lock: the update has been applied, so the next may be a delta against it. */
void connection_note_applied(connection *self);
/* Without the lock, once the device has finished with the route. */
void connection_stop_reading(connection *self);

#endif

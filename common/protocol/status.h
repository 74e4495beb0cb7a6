/* What a producer tells `weightsync status`: one head, and then a row for each consumer. */
#ifndef COMMON_PROTOCOL_STATUS_H
#define COMMON_PROTOCOL_STATUS_H

#include "common/control/codec.h"

/* A sync's time falls in the first bucket whose bound, in seconds, it does not exceed, or else in
 * the last. */
enum {
    STATUS_SYNC_BUCKETS = 18
};
extern const double status_sync_bounds[STATUS_SYNC_BUCKETS - 1];

/* Since the producer opened. A version that is sent again to late joiners counts again. */
typedef struct status_totals {
    uint64_t ok; /* updates, like the next three */
    uint64_t degraded;
    uint64_t failed;
    uint64_t superseded;
    uint64_t trainer_failures;
    uint64_t accept_failures; /* one for each consumer, like the next */
    uint64_t transfer_failures;
    uint64_t wire_bytes;
    uint64_t tensor_bytes; /* of the updates that reached a consumer, like the next four */
    int64_t waiting_time;
    int64_t planning_time;
    int64_t copying_time;
    span syncs;           /* a little-endian uint64 for each bucket */
    int64_t since_update; /* the last that succeeded, or else since the producer opened */
} status_totals;

/* 0 if the producer did not give it. */
uint64_t status_syncs_in(const status_totals *totals, size_t bucket);

typedef struct status_head {
    span activity;     /* "idle", "gathering" or "sending" */
    uint64_t versions; /* published so far; further attempts at one do not count */
    int64_t version;   /* the newest, if there is any */
    uint64_t consumers;
    status_totals totals;
} status_head;

typedef struct status_row {
    span name;
    uint64_t id; /* tells apart those of one name */
    span relay;  /* the producer's own consumer that it is behind; empty if it is one itself */
    span replica;
    uint64_t rank;
    span connection;  /* "connected", "silent" or "lost" */
    span state;       /* as it last said: "empty", "ready", "updating" or "dirty" */
    int64_t version;  /* if it is ready */
    span transport;   /* empty until it has accepted an update */
    uint64_t lag;     /* versions published since the one that it holds, */
    int64_t lag_time; /* and for how long it has lacked the first of them */
    span error;       /* why it last missed an update */
    bool answered;    /* it, with all its replica, has accepted or refused the update under way */
    bool paused;      /* the trainer's driver has paused its engine, */
    int64_t paused_time; /* and for how long */
} status_row;

extern const codec_schema status_head_schema;
extern const codec_schema status_row_schema;

#endif

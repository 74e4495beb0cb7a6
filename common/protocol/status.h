/* What a producer tells `weightsync status`: one head, and then a row for each consumer. */
#ifndef COMMON_PROTOCOL_STATUS_H
#define COMMON_PROTOCOL_STATUS_H

#include "common/control/codec.h"

typedef struct status_head {
    span activity;     /* "idle", "gathering" or "sending" */
    uint64_t versions; /* published so far; further attempts at one do not count */
    int64_t version;   /* the newest, if there is any */
    uint64_t consumers;
} status_head;

typedef struct status_row {
    span name;
    uint64_t id; /* tells apart those of one name */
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

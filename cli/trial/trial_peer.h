/* One process of a trial, which runs the tasks that its parent sends over a socket. */
#ifndef CLI_TRIAL_TRIAL_PEER_H
#define CLI_TRIAL_TRIAL_PEER_H

#include "cli/trial/model.h"
#include "common/settings/settings.h"

typedef enum peer_task {
    PEER_FIND_DEVICE,
    PEER_MEASURE_FLOOR,
    PEER_ALLOCATE,
    PEER_MEASURE_MEMORY,
    PEER_OPEN,
    PEER_FILL,
    PEER_TRANSFER, /* with apply = atomic, a consumer only connects */
    PEER_APPLY,    /* what it has staged */
    PEER_CHECK
} peer_task;

typedef struct peer_order {
    peer_task task;
    int64_t version;
    model_shape shape;
    model_storage storage; /* the peer puts in its own device and part */
    wsync_device consumer_device;
    uint64_t bytes;
    bool snapshots; /* the producer publishes without waiting, and then waits */
    char endpoint[SETTINGS_TEXT_BYTES];
} peer_order;

typedef struct update_times {
    double seconds; /* the next three are from the producer's report */
    double waiting_seconds;
    double planning_seconds;
    double copying_seconds;
    double stall_seconds; /* of a snapshot's call */
    double pause_seconds; /* with apply = atomic: the longest poll and apply of a consumer */
} update_times;

/* A task fills the fields that concern it. */
typedef struct peer_answer {
    wsync_error error; /* its status is the task's */
    wsync_device device;
    char device_model[256];
    double floor_seconds;
    uint64_t gpu_memory_in_use;
    char endpoint[SETTINGS_TEXT_BYTES];
    update_times times;
    uint64_t bytes;
    uint64_t wire_bytes;
    uint64_t most_received; /* by one consumer */
    char transport[32];
    char passed_over[1024];
} peer_answer;

/* Answers orders until the socket is closed. The role of `configured` is the peer's. */
void peer_serve(int socket, wsync_settings *configured);

#endif

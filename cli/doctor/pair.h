/* A producer and a consumer, and how each transport has done between them. */
#ifndef CLI_DOCTOR_PAIR_H
#define CLI_DOCTOR_PAIR_H

#include <weightsync/collective.h>

#include "cli/doctor/worker.h"

typedef struct finding {
    bool was_tried;
    wsync_error failure; /* its status is WSYNC_OK if the transport works */
    double bytes_per_second;
} finding;

typedef struct pair_end {
    worker *runner; /* NULL if it is on the other host */
    wsync_device device;
    probe_answer answer;
} pair_end;

typedef struct pair {
    pair_end ends[2];     /* the producer, and the consumer */
    wsync_group *hosts;   /* of the two doctors, whose ranks are the ends; NULL on one host */
    const char *endpoint; /* as this host knows it; NULL for a private one */
    int turn;             /* pairs that share a card have different ones, and are timed apart */
    uint64_t bytes;       /* of each update; 0 for what suits the devices */
    uint64_t seed;        /* random, and the same on both hosts */
    finding findings[TRANSPORT_COUNT];
} pair;

/* Tries one transport between all these pairs at once. They share no worker. It fails only if it is
 * interrupted, or loses the other host's doctor. */
WSYNC_MUST_USE wsync_status pairs_try(pair *all, size_t count, transport_kind kind,
                                      wsync_error *error);

/* Gives both doctors the `size` bytes of the one whose rank is `source`. */
WSYNC_MUST_USE wsync_status pair_share(const pair *self, int source, void *bytes, size_t size,
                                       wsync_error *error);

#endif

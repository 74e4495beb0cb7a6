/* What this process holds of the system, and what it has asked of its GPUs. */
#ifndef TESTS_END_TO_END_HARNESS_USAGE_H
#define TESTS_END_TO_END_HARNESS_USAGE_H

#include "common/base/error.h"

typedef struct usage {
    int64_t resident_bytes;
    int64_t heap_bytes;
    int64_t descriptors;
    int64_t threads;
    int64_t host_segments;    /* mappings of the library's shared host memory */
    int64_t host_segment_ids; /* their sum: it changes if one is replaced by another */
    int64_t gpu_allocations;  /* ever made */
    int64_t gpu_imports;      /* ever made */
    int64_t gpu_launches;     /* ever made */
    int64_t gpu_objects;      /* live allocations, pins, fences and streams */
    int64_t gpu_mappings;     /* live imports */
} usage;

/* Wraps the installed GPU backend, fake or real, in one that counts. */
void usage_count_gpu_calls(void);

usage usage_now(void);

/* Flips a bit in every 64 bytes of the ring that this producer made on `device`. */
wsync_status usage_damage_ring(wsync_device device, wsync_error *error);

#endif

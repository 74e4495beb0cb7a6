/* Running digests, which the host's copies and a GPU's both add to. */
#ifndef COMMON_COPY_DIGESTS_H
#define COMMON_COPY_DIGESTS_H

#include "common/memory/block.h"

/* Starts zeroed. */
typedef struct digests {
    uint64_t *sums; /* the host's part; all of it after digests_merge */
    size_t count;
    size_t capacity;

    wsync_device gpu;
    memory_block on_gpu;
    memory_block fetched; /* pinned */
    size_t gpu_capacity;
    size_t gpu_count; /* how many on the GPU have been zeroed for this update */
    size_t fetched_count;
} digests;

/* Forgets all sums. */
void digests_reset(digests *self);

/* Makes there be at least `count`; new ones are zero. */
WSYNC_MUST_USE wsync_status digests_extend(digests *self, size_t count, wsync_error *error);

/* After digests_merge: adds sum number `from` to number `to`. */
static inline void digests_add(digests *self, size_t to, size_t from) {
    self->sums[to] += self->sums[from];
}

/* Whether digests_on_gpu must move them, and so needs a fetch and a merge first. */
bool digests_outgrow_gpu(const digests *self);

/* The address for a launch on `stream`. */
WSYNC_MUST_USE wsync_status digests_on_gpu(digests *self, wsync_device gpu, wsync_stream stream,
                                           uint64_t **address, wsync_error *error);

/* Queues the copy of the GPU's part to the host. Merge once the stream has got that far. */
WSYNC_MUST_USE wsync_status digests_fetch(digests *self, wsync_stream stream, wsync_error *error);
void digests_merge(digests *self);

void digests_destroy(digests *self);

#endif

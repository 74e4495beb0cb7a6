/* Runs plans between tensors and a ring, on the host and on one GPU. One thread at a time. */
#ifndef COMMON_COPY_PLAN_RUNNER_H
#define COMMON_COPY_PLAN_RUNNER_H

#include "common/copy/digests.h"
#include "common/memory/ring.h"
#include "common/settings/settings.h"

/* A plan that is replayed, with the GPU's copy of its table. Starts zeroed. */
typedef struct kept_plan {
    plan plan;
    bool is_built;
    wsync_device gpu;
    void *uploaded;
    size_t room;
} kept_plan;

/* Where in the stream the work on each chunk of one ring ends. Starts zeroed. */
typedef struct chunk_fences {
    wsync_device gpu;
    device_fence *fences[SETTINGS_MAX_SLOTS];
    bool is_set[SETTINGS_MAX_SLOTS];
} chunk_fences;

typedef struct plan_runner {
    bool packs; /* into the ring; otherwise it unpacks */
    int64_t timeout;
    waiter *cancel;
    copy_pool *pool;
    digests digests;
    plan once; /* for the owner's copies that are not worth keeping */

    wsync_device gpu; /* WSYNC_CPU until it is given one */
    wsync_stream stream;
    bool has_queued; /* GPU work since the last drain */
    device_fence *drained;

    memory_block bounce; /* two halves */
    device_fence *bounce_fences[2];
    unsigned bounce_turn;
} plan_runner;

/* `cancel` and `pool` must outlive it. */
void plan_runner_init(plan_runner *self, bool packs, const settings *values, waiter *cancel,
                      copy_pool *pool);
/* Frees everything but its settings; it can be used again. */
void plan_runner_release(plan_runner *self);

/* Further work goes on `stream` of `gpu`, after all that was queued before. The GPU never changes,
 * except from WSYNC_CPU. */
WSYNC_MUST_USE wsync_status plan_runner_use(plan_runner *self, wsync_device gpu,
                                            wsync_stream stream, wsync_error *error);

/* It no longer holds, and must be built again. Its memory is kept. */
static inline void kept_plan_forget(kept_plan *self) {
    self->is_built = false;
}
void kept_plan_destroy(kept_plan *self);
/* Builds the plan of a whole update, by calling `add` for each name in each chunk of the ring.
 * With no ring, there is one chunk. */
WSYNC_MUST_USE wsync_status plan_runner_keep(plan_runner *self, kept_plan *kept,
                                             const chunk_ring *over, const manifest *tensors,
                                             plan_visitor add, void *context, wsync_error *error);

/* Moves chunk number `chunk` of the ring by a kept plan, or by `once`. With no ring, the plan's
 * addresses are all absolute. The host's part is complete on return. */
WSYNC_MUST_USE wsync_status plan_runner_replay(plan_runner *self, const kept_plan *kept,
                                               chunk_ring *over, uint64_t chunk,
                                               wsync_error *error);
/* For a plan whose copies have several offsets: moves the chunk to offset number `offset`. */
WSYNC_MUST_USE wsync_status plan_runner_replay_at(plan_runner *self, const kept_plan *kept,
                                                  uint32_t offset, chunk_ring *over, uint64_t chunk,
                                                  wsync_error *error);
WSYNC_MUST_USE wsync_status plan_runner_run_once(plan_runner *self, chunk_ring *over,
                                                 uint64_t chunk, wsync_error *error);
/* Empties `once`, to be built for a ring or for none. */
plan *plan_runner_start_once(plan_runner *self, const chunk_ring *over);

/* Records the present point of the stream as the end of a chunk, and asks whether it has passed. */
WSYNC_MUST_USE wsync_status plan_runner_record_fence(plan_runner *self, chunk_fences *fences,
                                                     uint64_t chunk, wsync_error *error);
WSYNC_MUST_USE wsync_status chunk_fences_passed(const chunk_fences *self, uint64_t chunk,
                                                bool *passed, wsync_error *error);
void chunk_fences_destroy(chunk_fences *self);

/* Makes fences and drains cover the caller's own work on the stream, though none is the plan
 * runner's. */
void plan_runner_follow_caller(plan_runner *self);

/* Waits for the work that the caller has queued on `stream`, before the host touches its memory. */
WSYNC_MUST_USE wsync_status plan_runner_await_caller(plan_runner *self, wsync_device gpu,
                                                     wsync_stream stream, wsync_error *error);

/* Waits until the GPU has finished, and merges digests that were fetched. */
WSYNC_MUST_USE wsync_status plan_runner_drain(plan_runner *self, wsync_error *error);
/* The same after a failure, so that no copy outlives its call. It cannot be cancelled. */
void plan_runner_drain_after_failure(plan_runner *self);

/* In place of a drain, when a fence has shown that nothing of the plan runner's is queued. */
void plan_runner_assume_drained(plan_runner *self);

/* Queues the fetch of the GPU's digests; they are merged by the next drain. */
WSYNC_MUST_USE wsync_status plan_runner_fetch_digests(plan_runner *self, wsync_error *error);

#endif

/* Applying changes on the CPU. Each change misses the cache, so speed depends only on how many
 * misses are under way at once. Vector instructions would not help. */
#include <stdatomic.h>

#include "kernels/cpu/delta_loops.h"
#include "kernels/delta.h"

enum {
    CLAIM_TILES = 16,
    PREFETCH_CHANGES = 24
};

static char *word_at(const delta_target *target, uint64_t word) {
    return (char *)(uintptr_t)delta_address(target, word);
}

COPY_INLINE void add_words(uint32_t width, const delta_target *target, uint64_t first,
                           const char *differences, uint32_t count) {
    const char *positions = differences + delta_positions_at(count, width);
    char *dense = target->ndim == 0 ? word_at(target, first) : NULL;
    for (uint32_t i = 0; i < count; i++) {
        uint64_t position = delta_load(positions, i, 2);
        char *word = dense ? dense + position * width : word_at(target, first + position);
        if (dense && i + PREFETCH_CHANGES < count) {
            __builtin_prefetch(dense + delta_load(positions, i + PREFETCH_CHANGES, 2) * width, 1);
        }
        delta_store(word, 0, width, delta_load(word, 0, width) + delta_load(differences, i, width));
    }
}

/* A row at a time, since finding an address takes divisions. */
COPY_INLINE void store_words(uint32_t width, const delta_target *target, uint64_t first,
                             const char *values, uint32_t count) {
    if (target->ndim == 0) {
        memcpy(word_at(target, first), values, (size_t)count * width);
        return;
    }
    uint64_t columns = (uint64_t)target->shape[target->ndim - 1];
    uint64_t step = (uint64_t)target->strides[target->ndim - 1] * width;
    for (uint64_t i = 0; i < count;) {
        uint64_t end = copy_min(count, i + columns - (target->first + first + i) % columns);
        for (uint64_t at = delta_address(target, first + i); i < end; i++, at += step) {
            delta_store((char *)(uintptr_t)at, 0, width, delta_load(values, i, width));
        }
    }
}

static void apply_tile(const delta_changes *changes, const delta_target *target, uint64_t tile) {
    const delta_run *run = &target->run;
    const char *bytes = changes->bytes + run->offset + tile * DELTA_TILE_BYTES;
    uint64_t first = tile * (DELTA_TILE_BYTES / run->width);
    uint32_t count = changes->counts[run->first_tile + tile];
    if (count == DELTA_DENSE) {
        count = delta_tile_bytes(run, tile) / run->width;
        DELTA_BY_WIDTH(store_words, run->width, target, first, bytes, count);
    } else {
        DELTA_BY_WIDTH(add_words, run->width, target, first, bytes, count);
    }
}

typedef struct apply_job {
    const delta_application *delta;
    uint64_t tiles;
    _Atomic uint64_t next;
} apply_job;

/* Here tiles are numbered through the targets, of which several may take the same run. */
static void apply_claims(void *context, unsigned worker) {
    (void)worker;
    apply_job *job = context;
    const delta_target *target = job->delta->targets;
    uint64_t passed = 0;
    for (uint64_t first; (first = atomic_fetch_add(&job->next, CLAIM_TILES)) < job->tiles;) {
        for (uint64_t tile = first; tile < copy_min(first + CLAIM_TILES, job->tiles); tile++) {
            while (tile - passed >= delta_run_tiles(&target->run)) {
                passed += delta_run_tiles(&target++->run);
            }
            apply_tile(&job->delta->changes, target, tile - passed);
        }
    }
}

void delta_apply_on_cpu(const delta_application *delta, copy_pool *pool) {
    apply_job job = {delta, 0, 0};
    for (size_t i = 0; i < delta->target_count; i++) {
        job.tiles += delta_run_tiles(&delta->targets[i].run);
    }
    copy_pool_share(job.tiles > CLAIM_TILES ? pool : NULL, apply_claims, &job);
}

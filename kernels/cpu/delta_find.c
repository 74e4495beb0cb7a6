/* The CPU's search for changes. A tile is first only compared, at the speed of memory; its few
 * changed words are then read again from the cache. */
#include <stdatomic.h>

#include "kernels/cpu/delta_loops.h"
#include "kernels/delta.h"

enum {
    CLAIM_TILES = 16
};

COPY_INLINE uint32_t list_words(uint32_t width, const char *fresh, const char *base, uint32_t words,
                                uint32_t most, uint16_t *positions) {
    uint32_t count = 0;
    uint32_t step = 8 / width;
    for (uint32_t word = 0; word < words && count <= most; word += step) {
        size_t group = word / step;
        if (words - word >= step && delta_load(fresh, group, 8) == delta_load(base, group, 8)) {
            continue;
        }
        for (uint32_t i = word; i < copy_min(word + step, words); i++) {
            positions[count] = (uint16_t)i;
            count += delta_load(fresh, i, width) != delta_load(base, i, width);
        }
    }
    return count;
}

uint32_t delta_portable_list(const char *fresh, const char *base, uint32_t words, uint32_t width,
                             uint32_t most, uint16_t *positions) {
    return DELTA_BY_WIDTH(list_words, width, fresh, base, words, most, positions);
}

COPY_INLINE void take_words(uint32_t width, const char *fresh, char *base,
                            const uint16_t *positions, uint32_t count, char *differences) {
    for (uint32_t i = 0; i < count; i++) {
        uint64_t word = delta_load(fresh, positions[i], width);
        delta_store(differences, i, width, word - delta_load(base, positions[i], width));
        delta_store(base, positions[i], width, word);
    }
}

static uint16_t find_in_tile(const delta_search *search, delta_lister *list, const delta_run *run,
                             uint64_t tile) {
    uint16_t positions[DELTA_LIST_ROOM];
    uint64_t offset = run->offset + tile * DELTA_TILE_BYTES;
    const char *fresh = search->fresh + offset;
    char *base = search->base + offset;
    char *found = search->found.bytes + offset;
    uint32_t bytes = delta_tile_bytes(run, tile);
    uint32_t most = delta_most_changes(bytes, run->width);
    uint32_t count = list(fresh, base, bytes / run->width, run->width, most, positions);
    if (count > most) {
        memcpy(base, fresh, bytes);
        memcpy(found, fresh, bytes);
        return DELTA_DENSE;
    }
    DELTA_BY_WIDTH(take_words, run->width, fresh, base, positions, count, found);
    memcpy(found + delta_positions_at(count, run->width), positions, count * sizeof(*positions));
    return (uint16_t)count;
}

void delta_find_tiles(const delta_search *search, delta_lister *list, uint64_t first,
                      uint64_t end) {
    const delta_run *run = search->runs + delta_find_run(search->runs, search->run_count, first);
    for (uint64_t tile = first; tile < end; tile++) {
        run += tile - run->first_tile == delta_run_tiles(run);
        search->found.counts[tile] = find_in_tile(search, list, run, tile - run->first_tile);
    }
}

typedef struct shared_search {
    const delta_search *search;
    delta_lister *list;
    uint64_t tiles;
    _Atomic uint64_t next;
} shared_search;

static void find_claims(void *context, unsigned worker) {
    (void)worker;
    shared_search *job = context;
    for (uint64_t first; (first = atomic_fetch_add(&job->next, CLAIM_TILES)) < job->tiles;) {
        delta_find_tiles(job->search, job->list, first, copy_min(first + CLAIM_TILES, job->tiles));
    }
}

void delta_find_on_cpu(const delta_search *search, copy_pool *pool) {
    if (search->run_count == 0) {
        return;
    }
    const delta_run *last = &search->runs[search->run_count - 1];
    delta_lister *list = delta_avx2_lister();
    shared_search job = {search, list ? list : delta_portable_list,
                         last->first_tile + delta_run_tiles(last), 0};
    copy_pool_share(job.tiles > CLAIM_TILES ? pool : NULL, find_claims, &job);
}

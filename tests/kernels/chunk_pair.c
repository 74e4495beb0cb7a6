#include "tests/kernels/chunk_pair.h"

#include <stdlib.h>

#include "tests/support/suite.h"

enum {
    TILE = 32768
};

uint64_t chunk_pair_random(uint64_t *state) {
    uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 32) * UINT64_C(0xd1342543de82ef95);
    bits = (bits ^ bits >> 29) * UINT64_C(0x9e3779b97f4a7c15);
    return bits ^ bits >> 32;
}

static uint64_t word_at(const char *bytes, uint32_t width) {
    uint64_t word = 0;
    memcpy(&word, bytes, width);
    return word;
}

static void add_run(chunk_pair *self, uint32_t width, uint64_t words) {
    delta_layout *layout = &self->layout;
    if (!array_reserve(&layout->runs, &layout->run_capacity, layout->count + 1,
                       sizeof(delta_run))) {
        abort();
    }
    layout->runs[layout->count++] = (delta_run){self->size, words * width, layout->tiles, width};
    layout->tiles += (words * width + TILE - 1) / TILE;
    self->size += round_up(words * width, 16);
}

delta_changes chunk_pair_allocate(const chunk_pair *self) {
    return (delta_changes){calloc(LARGER(self->layout.tiles, 1), 2),
                           calloc(LARGER(self->size, 1), 1)};
}

void chunk_pair_free(delta_changes changes) {
    free(changes.counts);
    free(changes.bytes);
}

static void fill(chunk_pair *self, uint64_t *state) {
    self->old = malloc(LARGER(self->size, 1));
    self->fresh = malloc(LARGER(self->size, 1));
    self->expected = chunk_pair_allocate(self);
    for (uint64_t at = 0; at < self->size; at += 8) {
        memcpy(self->old + at, &(uint64_t){chunk_pair_random(state)}, 8);
        memcpy(self->fresh + at, &(uint64_t){chunk_pair_random(state)}, 8);
    }
}

static uint16_t list_tile(chunk_pair *self, uint64_t offset, uint64_t bytes, uint32_t width) {
    static uint16_t positions[TILE];
    char *list = self->expected.bytes + offset;
    uint64_t count = 0;
    for (uint64_t at = 0; at < bytes; at += width) {
        uint64_t difference =
            word_at(self->fresh + offset + at, width) - word_at(self->old + offset + at, width);
        if (difference != 0) {
            memcpy(list + count * width, &difference, width);
            positions[count++] = (uint16_t)(at / width);
        }
    }
    if (count * (width + 2) >= bytes) {
        memcpy(list, self->fresh + offset, bytes);
        return 0xFFFF;
    }
    memcpy(list + round_up(count * width, 2), positions, count * 2);
    return (uint16_t)count;
}

static void change_run(chunk_pair *self, const delta_run *run, uint64_t *state, unsigned per_mille,
                       bool by_steps) {
    static const int64_t steps[] = {-2, -1, 1, 2};
    for (uint64_t at = run->offset; at < run->offset + run->bytes; at += run->width) {
        uint64_t chance = chunk_pair_random(state);
        uint64_t word = word_at(self->old + at, run->width);
        if (chance % 1000 < per_mille) {
            /* Or by one bit, which may be the sign's or any other byte's. */
            word = by_steps ? word + (uint64_t)steps[chance >> 62]
                            : word ^ UINT64_C(1) << (chance >> 32) % (run->width * 8);
        }
        memcpy(self->fresh + at, &word, run->width);
    }
    for (uint64_t at = 0; at < run->bytes; at += TILE) {
        self->expected.counts[run->first_tile + at / TILE] =
            list_tile(self, run->offset + at, SMALLER(TILE, run->bytes - at), run->width);
    }
}

chunk_pair chunk_pair_draw(uint64_t *state, size_t runs, uint64_t most_words) {
    /* Those in the middle lie where tiles of some width turn dense. */
    static const unsigned shares[] = {0, 1, 20, 20, 150, 333, 500, 667, 800, 1000};
    chunk_pair self = {0};
    for (size_t i = 0; i < runs; i++) {
        uint64_t most = 1 + (most_words >> chunk_pair_random(state) % 4 * 5);
        uint32_t width = 1U << chunk_pair_random(state) % 4;
        add_run(&self, width, 1 + chunk_pair_random(state) % most);
    }
    fill(&self, state);
    for (size_t i = 0; i < runs; i++) {
        uint64_t chance = chunk_pair_random(state);
        change_run(&self, &self.layout.runs[i], state, shares[chance % COUNT_OF(shares)],
                   chance >> 63);
    }
    return self;
}

chunk_pair chunk_pair_drift(uint64_t *state, uint32_t width, uint64_t words, unsigned per_mille) {
    chunk_pair self = {0};
    add_run(&self, width, words);
    fill(&self, state);
    change_run(&self, self.layout.runs, state, per_mille, true);
    return self;
}

void chunk_pair_destroy(chunk_pair *self) {
    delta_layout_destroy(&self->layout);
    chunk_pair_free(self->expected);
    free(self->old);
    free(self->fresh);
}

void chunk_pair_expect(const chunk_pair *self, delta_changes found) {
    bool same = memcmp(found.counts, self->expected.counts, self->layout.tiles * 2) == 0;
    ck_assert_msg(same, "the counts differ");
    for (const delta_run *run = self->layout.runs; run < self->layout.runs + self->layout.count;
         run++) {
        for (uint64_t at = 0; at < run->bytes; at += TILE) {
            uint64_t count = found.counts[run->first_tile + at / TILE];
            const char *got = found.bytes + run->offset + at;
            const char *wanted = self->expected.bytes + run->offset + at;
            uint64_t positions = round_up(count * run->width, 2);
            same &= count == 0xFFFF
                        ? memcmp(got, wanted, SMALLER(TILE, run->bytes - at)) == 0
                        : memcmp(got, wanted, count * run->width) == 0 &&
                              memcmp(got + positions, wanted + positions, count * 2) == 0;
        }
    }
    ck_assert_msg(same, "the lists differ");
}

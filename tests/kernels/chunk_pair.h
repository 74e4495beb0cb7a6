/* Two random versions of a chunk, and their changes as a plain loop finds them. */
#ifndef TESTS_KERNELS_CHUNK_PAIR_H
#define TESTS_KERNELS_CHUNK_PAIR_H

#include "common/delta/delta.h"

typedef struct chunk_pair {
    delta_layout layout;
    uint64_t size; /* of each buffer; the padding between runs differs in the two versions */
    char *old;
    char *fresh;
    delta_changes expected;
} chunk_pair;

uint64_t chunk_pair_random(uint64_t *state);

/* Runs of every width, each with its own share of changes: from none to all. */
chunk_pair chunk_pair_draw(uint64_t *state, size_t runs, uint64_t most_words);
/* One run, in which so many words in 1,000 move by a step or two. */
chunk_pair chunk_pair_drift(uint64_t *state, uint32_t width, uint64_t words, unsigned per_mille);
void chunk_pair_destroy(chunk_pair *self);

/* Of just the right sizes, so that a sanitizer sees any access outside. */
delta_changes chunk_pair_allocate(const chunk_pair *self);
void chunk_pair_free(delta_changes changes);

/* Ends the test unless the counts, and the bytes that they give meaning to, are those expected. */
void chunk_pair_expect(const chunk_pair *self, delta_changes found);

#endif

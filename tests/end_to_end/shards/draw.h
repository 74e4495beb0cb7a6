/* Random models, and random ways to hold and to want their shards. */
#ifndef TESTS_END_TO_END_SHARDS_DRAW_H
#define TESTS_END_TO_END_SHARDS_DRAW_H

#include "tests/end_to_end/shards/sharded_job.h"

/* The pattern of a selection: some tensors of every model match it. */
#define DRAW_SELECTION "a.*"

void draw_seed(uint64_t seed);
/* With some seeds, tensors are cut evenly and wanted across the cuts, so that ranks share lists of
 * pieces and an engine shares its plans. */
bool draw_is_even(void);
/* From 0 up to, but not including, `end`. */
int64_t draw_below(int64_t end);
bool draw_one_in(int64_t odds);

/* Fills the fixture's catalog. */
void draw_model(void);
/* Fills the ranks' catalogs so that they cover it; with `whole`, no tensor is cut. */
void draw_holdings(bool whole);

typedef struct draw_terms {
    wsync_dtype narrowed; /* the producer's `dtype`, or 0 */
    bool casts;
    bool selects;
    bool keeps_ties; /* the producer says which names are tied */
} draw_terms;

/* Both fill an engine's catalog, and give the bytes that it wants, as they are sent. */
uint64_t draw_destinations(catalog *into, draw_terms terms);
uint64_t draw_load(catalog *into, draw_terms terms);

#endif

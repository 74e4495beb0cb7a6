/* Manifests and shard maps written out in a line each. A call that fails ends the test. */
#ifndef TESTS_COMMON_SHARD_HOLDINGS_H
#define TESTS_COMMON_SHARD_HOLDINGS_H

#include "common/protocol/shard_map_codec.h"

/* Rows and columns of a matrix, each from the first up to the second number. */
#define BLOCK(top, bottom, left, right)                                                            \
    ((region){2, (int64_t[]){top, left}, (int64_t[]){(bottom) - (top), (right) - (left)}})
#define SHAPE(...) ((int64_t[]){__VA_ARGS__})

/* Adds a shard of a bfloat16 tensor. */
void hold(manifest *held, const char *name, const int64_t *whole, region part);
void hold_tied(manifest *held, const char *name, uint32_t original);

/* As a rank group would. Rank r's info has the host r + 1 and the endpoint "rank-r", and if r is
 * odd, a GPU whose UUID is all r. */
blob holdings_encode(const manifest *held, size_t ranks);
wsync_status holdings_decode(shard_map *made, const manifest *held, size_t ranks,
                             wsync_error *error);
void holdings_destroy(manifest *held, size_t ranks);

bool manifests_are_equal(const manifest *a, const manifest *b);

#endif

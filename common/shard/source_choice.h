/* Which rank of a producer sends each element that a consumer wants.
 *
 * Ranks whose pieces differ only in their offsets share one list, as most of FSDP's do. So time and
 * memory grow as tensors times different lists, plus ranks times different patterns of wants. */
#ifndef COMMON_SHARD_SOURCE_CHOICE_H
#define COMMON_SHARD_SOURCE_CHOICE_H

#include "common/shard/piece_list.h"
#include "common/shard/want_patterns.h"

/* Starts zeroed. */
typedef struct source_choice {
    rank_list *ranks;
    size_t rank_count;
    shared_list *lists; /* each in the order of the wants */
    size_t list_count;
} source_choice;

/* Gives every wanted element exactly one source, or fails with WSYNC_ERR_MISMATCH, naming a region
 * that nobody holds. If several ranks hold a region, it takes the smallest distances[rank], and
 * evens out the bytes among those; the same arguments give the same lists. `distances` may be NULL
 * if all are equal. The result borrows nothing. A failure leaves no ranks. */
WSYNC_MUST_USE wsync_status source_choice_build(source_choice *self, const shard_map *map,
                                                const want *wants, size_t count,
                                                const uint8_t *distances, wsync_error *error);
void source_choice_destroy(source_choice *self);

/* The rank's payload. Its regions are those of another rank; rank_list_region gives its own. */
static inline const manifest *source_choice_payload(const source_choice *self, size_t rank) {
    return &self->ranks[rank].shared->first.pieces;
}

#endif

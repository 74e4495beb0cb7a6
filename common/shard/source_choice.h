/* Which rank of a producer sends each element that a consumer wants. */
#ifndef COMMON_SHARD_SOURCE_CHOICE_H
#define COMMON_SHARD_SOURCE_CHOICE_H

#include "common/shard/shard_map.h"

/* From all ranks; one rank gives at most WSYNC_MAX_TENSORS. */
#define SOURCE_CHOICE_MAX_PIECES (1 << 25)

typedef struct want {
    uint32_t tensor; /* in the shard map's `tensors` */
    region part;
} want;

/* What one rank sends to one consumer. Starts zeroed. */
typedef struct piece_list {
    manifest pieces; /* by manifest_add_piece; none is empty */
    uint32_t *held;  /* for each piece, its entry in that rank's manifest */
    uint32_t *wants; /* and the want that it serves; 0 on the producer */
    size_t held_capacity;
    size_t want_capacity;
} piece_list;

/* Adds `part` of entry `index` of `from`, as manifest_add_piece does. */
WSYNC_MUST_USE wsync_status piece_list_add(piece_list *self, const manifest *from, size_t index,
                                           region part, uint32_t held, uint32_t served,
                                           wsync_error *error);
void piece_list_destroy(piece_list *self);

/* Starts zeroed. */
typedef struct source_choice {
    piece_list *lists; /* by rank, each in the order of the wants */
    size_t rank_count;
    size_t list_capacity;
} source_choice;

/* Gives every wanted element exactly one source, or fails with WSYNC_ERR_MISMATCH, naming a region
 * that nobody holds. If several ranks hold a region, it takes the smallest distances[rank], and
 * among those the rank with the fewest bytes so far; the same arguments give the same lists.
 * `distances` may be NULL if all are equal. The result borrows nothing. A failure leaves no
 * ranks. */
WSYNC_MUST_USE wsync_status source_choice_build(source_choice *self, const shard_map *map,
                                                const want *wants, size_t count,
                                                const uint8_t *distances, wsync_error *error);
void source_choice_destroy(source_choice *self);

#endif

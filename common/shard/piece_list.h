/* The pieces that one rank of a producer sends to one consumer, in order. */
#ifndef COMMON_SHARD_PIECE_LIST_H
#define COMMON_SHARD_PIECE_LIST_H

#include "common/tensor/manifest.h"

/* Starts zeroed. */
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

/* The lists of several ranks, which differ only in where the pieces lie in their tensors. So the
 * ranks' payloads are laid out alike. Starts zeroed. */
typedef struct shared_list {
    uint32_t *ranks; /* in order */
    uint32_t rank_count;
    piece_list first; /* the list of the first of them */

    /* Pieces have few different regions, which are numbered as they appear. */
    uint32_t *region_of; /* each piece */
    size_t *starts;      /* of each region, in `offsets` */
    int64_t *offsets;    /* for each region, its offset on each of the ranks */
    size_t region_count, offset_count;
    size_t piece_capacity, region_capacity, offset_capacity;
} shared_list;

/* For an empty list. It copies `ranks`. */
WSYNC_MUST_USE wsync_status shared_list_set_ranks(shared_list *self, const uint32_t *ranks,
                                                  uint32_t count, wsync_error *error);
/* Adds the next region, and gives room for its offset on each rank. NULL if memory runs out. */
int64_t *shared_list_add_region(shared_list *self, int ndim);
/* As piece_list_add, for region `number` with that shape. */
WSYNC_MUST_USE wsync_status shared_list_add(shared_list *self, const manifest *from, size_t index,
                                            uint32_t number, const int64_t *shape, uint32_t held,
                                            uint32_t served, wsync_error *error);
void shared_list_destroy(shared_list *self);

/* One rank's list. */
typedef struct rank_list {
    const shared_list *shared;
    uint32_t member; /* in its `ranks` */
} rank_list;

static inline region rank_list_region(rank_list self, size_t piece) {
    const shared_list *shared = self.shared;
    region part = manifest_region(&shared->first.pieces, piece);
    part.offset = shared->offsets + shared->starts[shared->region_of[piece]] +
                  (size_t)self.member * (size_t)part.ndim;
    return part;
}

#endif

/* Which pieces a consumer asks of each rank of the producer, when it does not take the whole
 * payload. */
#ifndef CONSUMER_INPUT_PIECE_REQUEST_H
#define CONSUMER_INPUT_PIECE_REQUEST_H

#include "consumer/input/input.h"

typedef struct rank_request {
    size_t source; /* its number among the ranks that are read */
    manifest held; /* the rank's own manifest, once it has been asked for */
} rank_request;

/* Starts zeroed. */
typedef struct piece_request {
    const shard_map *holders;
    source_choice choice;
    rank_request *ranks;
    blob *encoded; /* by rank: its pieces, as they travel */
    size_t rank_count;
    blob read_ranks; /* a bit for rank 0, and for each other that has pieces */
    uint64_t bytes;
} piece_request;

/* Finds the nearest source for everything that is wanted. `holders` must outlast the request. */
WSYNC_MUST_USE wsync_status piece_request_build(piece_request *self, const shard_map *holders,
                                                const want_list *wants, wsync_device gpu,
                                                wsync_error *error);

/* For a rank that is read: all of its source that does not depend on the route. */
input_source piece_request_source(const piece_request *self, size_t rank);

/* Fills in that rank's `held`, which only a consumer that maps its tensors needs. */
WSYNC_MUST_USE wsync_status piece_request_list_held(piece_request *self, size_t rank,
                                                    wsync_error *error);

void piece_request_destroy(piece_request *self);

#endif

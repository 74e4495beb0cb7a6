/* The spare copy as the one source of an input. Each want is one piece, in an entry of the spare.
 */
#ifndef CONSUMER_ATOMIC_SPARE_SOURCE_H
#define CONSUMER_ATOMIC_SPARE_SOURCE_H

#include "consumer/atomic/spare.h"
#include "consumer/input/input.h"

/* Starts zeroed. */
typedef struct spare_source {
    spare *spare;
    piece_list list;  /* its `held` are the spare's entries */
    char **addresses; /* of each piece's entry, for its reader; NULL if it must be fetched */
    size_t address_capacity;
    uint64_t wants, layouts; /* that those were found for; 0 for none */
    wsync_device device;
    input_source source;

    /* A host cannot read an entry on a GPU. If there is one, each piece is a chunk, and such an
     * entry is first copied here. That lasts only until the spare mirrors the destinations. */
    bool fetches;
    memory_block fetched;
    size_t next_piece;
} spare_source;

/* Finds the wants, which must be WANT_SEPARATE_REGIONS, and fills in `source`. */
WSYNC_MUST_USE wsync_status spare_source_open(spare_source *self, spare *copy,
                                              const manifest *tensors, const want_list *wants,
                                              const input_needs *needs, wsync_error *error);
/* As `next` and `locate` in input.h. */
WSYNC_MUST_USE wsync_status spare_source_next(spare_source *self, plan_runner *runner,
                                              input_chunk *chunk, wsync_error *error);
plan_side spare_source_locate(const spare_source *self, uint32_t piece);

/* It can be used again. */
void spare_source_free_memory(spare_source *self);

#endif

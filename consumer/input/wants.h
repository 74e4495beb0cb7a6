/* What a consumer wants of an update. A want is a region of one tensor that is received once. Its
 * uses are the destinations, or the names to load, that take those bytes; tied names share a want.
 */
#ifndef CONSUMER_INPUT_WANTS_H
#define CONSUMER_INPUT_WANTS_H

#include "common/shard/source_choice.h"

typedef enum want_mode {
    /* The whole payload comes anyway. Want i is all of tensor i, and may have no use. */
    WANT_PAYLOAD,
    /* Only what is used comes, and uses of the same region share a want. */
    WANT_SHARED_REGIONS,
    /* Every use has a want of its own. */
    WANT_SEPARATE_REGIONS
} want_mode;

typedef struct want_use {
    uint32_t tensor;
    uint32_t destination; /* NO_TENSOR in a load */
    uint32_t want;
    /* The next use of the same want, or NO_TENSOR. The list starts with the earliest use, and the
     * others follow newest first. */
    uint32_t next;
    bool takes_all; /* of the want; false for a shard of a tensor that comes whole */
} want_use;

typedef struct want_links {
    uint32_t first_use; /* NO_TENSOR if it has none */
    uint32_t earlier;   /* 1 + the previous want of the same bytes, or 0 */
} want_links;

/* Starts zeroed. Wants and uses are in the order of the producer's tensors, so consumers that want
 * the same ask for the same. */
typedef struct want_list {
    want_mode mode;
    uint64_t generation; /* rises with every reset */
    want *wants;
    want_links *links;
    size_t count;
    want_use *uses;
    size_t use_count;
    uint64_t used_bytes; /* of the tensors that have a use */

    uint32_t *latest; /* for each tensor: 1 + its last want, or 0 */
    size_t tensor_count;
    size_t want_capacity, link_capacity, use_capacity, latest_capacity;
} want_list;

/* Empties it and keeps its memory. */
void want_list_reset(want_list *self, want_mode mode);

/* Takes note of the tensors that are new since the last call, before any use of them is added. */
WSYNC_MUST_USE wsync_status want_list_extend(want_list *self, const manifest *tensors,
                                             wsync_error *error);
/* `part` must stay valid for as long as the list. */
WSYNC_MUST_USE wsync_status want_list_add_use(want_list *self, const manifest *tensors,
                                              uint32_t tensor, uint32_t destination, region part,
                                              wsync_error *error);

void want_list_destroy(want_list *self);

#define FOR_USES(index, list, of_want)                                                             \
    for (uint32_t(index) = (list)->links[of_want].first_use; (index) != NO_TENSOR;                 \
         (index) = (list)->uses[index].next)

#endif

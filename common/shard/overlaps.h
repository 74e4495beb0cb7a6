/* Which views of a list share memory without being tied, as x and its transpose do. */
#ifndef COMMON_SHARD_OVERLAPS_H
#define COMMON_SHARD_OVERLAPS_H

#include "common/tensor/view_list.h"

typedef struct overlap {
    uint32_t first;
    uint32_t second;
} overlap;

/* Starts zeroed. Of tied views, only the original appears. */
typedef struct overlaps {
    /* For each view, whether it may share a byte with another; NULL if none does. The search is
     * limited to about linear time, and a view that it cannot prove separate in that time counts as
     * sharing. */
    bool *is_shared;
    overlap *pairs; /* some of those that certainly do */
    size_t count;
    size_t capacity;
} overlaps;

/* `self` must be zeroed, and be destroyed whatever the result. */
WSYNC_MUST_USE wsync_status overlaps_find(overlaps *self, const view_list *list,
                                          wsync_error *error);
void overlaps_destroy(overlaps *self);

/* For views of one tensor: whether their regions meet, and have those elements at one address. */
bool views_place_alike(const wsync_view *a, const wsync_view *b);

#endif

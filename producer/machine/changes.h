/* Which tensors the caller has changed, and when, as far as its publishes tell.
 *
 * Every publish is a revision, whatever its version and whether or not it is ever offered. It is
 * taken to have changed every tensor, unless it is partial and all its names are known. A partial
 * update's base is the last revision that changed a tensor which the update leaves out. */
#ifndef PRODUCER_MACHINE_CHANGES_H
#define PRODUCER_MACHINE_CHANGES_H

#include "common/tensor/manifest.h"

/* Starts zeroed. */
typedef struct changes {
    uint64_t revision; /* the latest */
    bool is_partial;   /* the latest revision is a partial update */
    bool is_listed;    /* and its names are known */
    uint64_t all_at;   /* the last earlier revision that may have changed every tensor */

    manifest names;       /* changed since `all_at`; only the names are used */
    uint64_t *changed_at; /* the last revision that changed each of them */
    size_t capacity;
    uint64_t manifest_id; /* of the latest list, or 0, */
    uint64_t listed_at;   /* and its revision */
} changes;

/* Gives the new revision. */
uint64_t changes_begin(changes *self, bool partial);

/* If the latest revision is partial: these are all of its tensors. Lists with the same
 * `manifest_id` are equal, unless that is 0. */
WSYNC_MUST_USE wsync_status changes_list(changes *self, const manifest *tensors,
                                         uint64_t manifest_id, wsync_error *error);

/* Of the latest revision, once it is listed. */
uint64_t changes_base(const changes *self);
/* Before that: the base that it will have if it repeats the last revision with the `first` name. */
uint64_t changes_guess_base(const changes *self, span first);

void changes_destroy(changes *self);

#endif

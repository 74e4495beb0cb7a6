/* The inside of a rank group. */
#ifndef PRODUCER_RANKS_RANK_GROUP_PARTS_H
#define PRODUCER_RANKS_RANK_GROUP_PARTS_H

#include "common/collective/group.h"
#include "common/shard/shard_map.h"
#include "producer/ranks/rank_group.h"

struct rank_group {
    resources *own;
    int32_t rank;
    int32_t ranks;
    wsync_group *group; /* NULL until it has formed; one that has failed stays until an exchange */
    /* Where the group listens, while rank 0 waits for it to form. Under the event loop's lock. */
    char location[SETTINGS_TEXT_BYTES];
    struct locator *locator; /* while another rank joins it */

    /* This rank's part of the shard map. */
    bool is_described;
    uint64_t manifest_id;
    shard_map_rank_info info;
    char endpoint[SETTINGS_TEXT_BYTES];
    blob catalog;
    blob regions;

    bool wants_digests;
    bool has_shard_map; /* `shard_map` has this rank's present holdings, and is from this group */
    blob shard_map;
    blob scratch;
};

/* ---- endpoints.c ---- */

/* Where rank 0's group listens; for tcp, with port 0. */
WSYNC_MUST_USE wsync_status rank_group_collective_endpoint(const settings *values,
                                                           char endpoint[SETTINGS_TEXT_BYTES],
                                                           wsync_error *error);
/* The same for another rank, which has been told rank 0's `location`. */
WSYNC_MUST_USE wsync_status rank_group_joining_endpoint(const settings *values, span location,
                                                        char endpoint[SETTINGS_TEXT_BYTES],
                                                        wsync_error *error);
/* Where consumers reach this rank, once it has reached rank 0. */
WSYNC_MUST_USE wsync_status rank_group_advertised_endpoint(const rank_group *self,
                                                           char endpoint[SETTINGS_TEXT_BYTES],
                                                           wsync_error *error);

/* ---- join.c ---- */

/* Closes the group, if there is one, and waits for all ranks to form another. */
WSYNC_MUST_USE wsync_status rank_group_form(rank_group *self, wsync_error *error);

/* ---- rank_group.c: collectives on plain memory. A failure is the group's. ---- */

WSYNC_MUST_USE wsync_status rank_group_reduce(rank_group *self, int64_t *values, size_t count,
                                              wsync_reduction reduction, wsync_error *error);
WSYNC_MUST_USE wsync_status rank_group_gather(rank_group *self, const void *own, size_t size,
                                              void *all, wsync_error *error);
WSYNC_MUST_USE wsync_status rank_group_spread(rank_group *self, void *bytes, size_t size,
                                              int32_t source, wsync_error *error);
/* Gives the blob this size. The others would wait for a rank that cannot, so that fails the
 * group. */
WSYNC_MUST_USE wsync_status rank_group_resize(rank_group *self, blob *bytes, size_t size,
                                              wsync_error *error);

#endif

/* The inside of a crew. */
#ifndef PRODUCER_CREW_PARTS_H
#define PRODUCER_CREW_PARTS_H

#include "common/collective/group.h"
#include "common/tensor/atlas.h"
#include "producer/crew.h"

struct crew {
    party *own;
    int32_t rank;
    int32_t ranks;
    wsync_group *group; /* NULL until it has formed; one that has failed stays until a meeting */
    /* Where the group listens, while rank 0 waits for it to form. Under the pump's lock. */
    char location[SETTINGS_TEXT_BYTES];
    struct locator *locator; /* while another rank joins it */

    /* This rank's part of the atlas. */
    bool is_described;
    uint64_t manifest_id;
    atlas_card card;
    char endpoint[SETTINGS_TEXT_BYTES];
    blob catalog;
    blob regions;

    bool wants_digests;
    bool has_atlas; /* of the holdings as described, from this group */
    blob atlas;
    blob scratch;
};

/* ---- crew_endpoints.c ---- */

/* Where rank 0's group listens; for tcp, with port 0. */
WSYNC_MUST_USE wsync_status crew_group_endpoint(const settings *values,
                                                char endpoint[SETTINGS_TEXT_BYTES],
                                                wsync_error *error);
/* The same for another rank, which has been told rank 0's `location`. */
WSYNC_MUST_USE wsync_status crew_joining_endpoint(const settings *values, span location,
                                                  char endpoint[SETTINGS_TEXT_BYTES],
                                                  wsync_error *error);
/* Where consumers reach this rank, once it has reached rank 0. */
WSYNC_MUST_USE wsync_status crew_advertised_endpoint(const crew *self,
                                                     char endpoint[SETTINGS_TEXT_BYTES],
                                                     wsync_error *error);

/* ---- crew_forming.c ---- */

/* Closes the group, if there is one, and waits for all ranks to form another. */
WSYNC_MUST_USE wsync_status crew_form(crew *self, wsync_error *error);

/* ---- crew.c: collectives on plain memory. A failure is the group's. ---- */

WSYNC_MUST_USE wsync_status crew_reduce(crew *self, int64_t *values, size_t count,
                                        wsync_reduction reduction, wsync_error *error);
WSYNC_MUST_USE wsync_status crew_gather(crew *self, const void *own, size_t size, void *all,
                                        wsync_error *error);
WSYNC_MUST_USE wsync_status crew_spread(crew *self, void *bytes, size_t size, int32_t source,
                                        wsync_error *error);
/* Gives the blob this size. The others would wait for a rank that cannot, so that fails the group.
 */
WSYNC_MUST_USE wsync_status crew_resize(crew *self, blob *bytes, size_t size, wsync_error *error);

#endif

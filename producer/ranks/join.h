/* How the ranks find each other: they ask rank 0, at the producer's endpoint, where its group is.
 */
#ifndef PRODUCER_RANKS_JOIN_H
#define PRODUCER_RANKS_JOIN_H

#include "common/collective/group.h"
#include "common/transport/resources.h"

/* Starts zeroed, but for `own`, whose `endpoint` must stay rank 0's. */
typedef struct rank_join {
    resources *own;
    /* Where the group listens, while rank 0 waits for it to form. Under the event loop's lock. */
    char location[SETTINGS_TEXT_BYTES];
    struct locator *locator; /* while another rank joins it */
} rank_join;

/* With the event loop's lock held: answers a MESSAGE_LOCATE. */
void rank_join_receive(rank_join *self, channel_peer from);
/* Without it: waits for all ranks to form a group. */
WSYNC_MUST_USE wsync_status rank_join_form(rank_join *self, wsync_group **group,
                                           wsync_error *error);

#endif

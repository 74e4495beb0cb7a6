/* The ranks of one replica, as a group of the collective core. Only the engine's thread uses it. */
#ifndef CONSUMER_ATOMIC_REPLICA_GROUP_H
#define CONSUMER_ATOMIC_REPLICA_GROUP_H

#include <weightsync/collective.h>

#include "common/transport/resources.h"
#include "consumer/atomic/replica_vote.h"

/* Starts zeroed. */
typedef struct replica_group {
    resources *own;
    size_t ranks;
    replica_vote *votes; /* of the last exchange, by rank */
    wsync_group *group;  /* NULL until it has formed, and for a lone consumer */
    bool has_failed;
} replica_group;

/* Does not wait. */
WSYNC_MUST_USE wsync_status replica_group_init(replica_group *self, resources *own,
                                               wsync_error *error);
void replica_group_destroy(replica_group *self);

/* The next two are collective, wait for the other ranks for `wait_limit`, and honour the handle's
 * waiter. The first forms the group, unless there is one that has not been seen to fail. */
WSYNC_MUST_USE wsync_status replica_group_form(replica_group *self, int64_t wait_limit,
                                               wsync_error *error);
WSYNC_MUST_USE wsync_status replica_group_exchange(replica_group *self, const replica_vote *own,
                                                   int64_t wait_limit, wsync_error *error);

/* Before acting on an exchange. A rank that came late can finish one that the others have already
 * given up on, but not this after it. */
WSYNC_MUST_USE wsync_status replica_group_confirm(replica_group *self, wsync_error *error);

/* For a rank that will not vote: fails the others' exchange at once, and its own later ones. */
void replica_group_leave(replica_group *self, const char *reason);

#endif

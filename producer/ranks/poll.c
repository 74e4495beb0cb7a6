/* What the ranks tell each other between updates. */
#include "common/collective/link_deadline.h"
#include "producer/ranks/rank_group_parts.h"

static wsync_status exchange(rank_group *self, const void *own, size_t size, void *all,
                             wsync_error *error) {
    link_begin_wait(&self->group->link, true);
    wsync_status status = rank_group_gather(self, own, size, all, error);
    link_begin_wait(&self->group->link, false);
    return status;
}

wsync_status rank_group_poll(rank_group *self, bool insists, const void *own, size_t size,
                             void *all, wsync_error *error) {
    if (self->group != NULL && link_check(&self->group->link, true, NULL) == WSYNC_OK) {
        /* A failure within two pings may be the late news of a rank that left earlier. That rank
         * may be back, so form a new group and try again. */
        int64_t news_due = clock_now() + 2 * link_ping_interval(&self->group->link);
        wsync_status status = exchange(self, own, size, all, error);
        if (status != WSYNC_ERR_PEER || !insists || clock_now() > news_due) {
            return status;
        }
    } else if (!insists) {
        return error_set(error, WSYNC_ERR_PEER, "a rank of the producer has failed or gone");
    }
    self->has_shard_map = false;
    TRY(rank_group_form(self, error));
    return exchange(self, own, size, all, error);
}

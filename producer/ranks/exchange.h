/* The start of an update: two rounds in which the ranks compare what they publish, and more only if
 * they differ or their holdings have changed. */
#ifndef PRODUCER_RANKS_EXCHANGE_H
#define PRODUCER_RANKS_EXCHANGE_H

#include "common/shard/shard_map.h"
#include "producer/ranks/rank_group.h"

/* What one rank is about to publish. */
typedef struct rank_header {
    const wsync_error *failure; /* NULL unless this rank cannot publish; all then fail, naming it */
    bool only_meets;            /* see rank_exchange_meet */
    int64_t version;
    bool partial;
    bool adds;            /* its tensors come one at a time */
    bool is_agreed;       /* the ranks of the present group have chosen it together */
    const manifest *held; /* NULL for nothing */
    uint64_t manifest_id; /* changes when `held` does */
    bool has_gpu;
    uint8_t gpu[16];
} rank_header;

/* Starts zeroed, but for `group`. */
typedef struct rank_exchange {
    rank_group *group;

    /* This rank's part of the shard map. */
    bool is_described;
    uint64_t manifest_id;
    shard_map_rank_info info;
    char endpoint[SETTINGS_TEXT_BYTES];
    blob name_list;
    blob regions;

    bool wants_digests; /* some rank has the `digest` setting */
    bool has_shard_map; /* with this rank's present holdings, */
    uint64_t formed;    /* from the group that was formed this many times */
    blob shard_map;
    blob scratch;
} rank_exchange;

/* Waits up to accept_timeout for all ranks, and fails on all alike unless they publish the same and
 * their holdings fit together. *encoded is for shard_map_decode, and is valid until the next call.
 * *changed is the same on all ranks, and false only if the shard map is that of the last success.
 */
WSYNC_MUST_USE wsync_status rank_exchange_run(rank_exchange *self, const rank_header *header,
                                              span *encoded, bool *changed, wsync_error *error);
/* Waits likewise, and exchanges nothing. It fails on all ranks if one is in rank_exchange_run, with
 * that one's failure if it has any. */
WSYNC_MUST_USE wsync_status rank_exchange_meet(rank_exchange *self, wsync_error *error);
void rank_exchange_destroy(rank_exchange *self);

#endif

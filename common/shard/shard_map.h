/* Who holds what: the manifests of all ranks of a producer, checked against each other. */
#ifndef COMMON_SHARD_SHARD_MAP_H
#define COMMON_SHARD_SHARD_MAP_H

#include "common/settings/settings.h"
#include "common/shard/shard_map_tables.h"

/* Builds the map of a producer with one rank, whose info is blank. If `held` has no shards,
 * `tensors` gets the same indices. */
WSYNC_MUST_USE wsync_status shard_map_of_manifest(shard_map *self, const manifest *held,
                                                  wsync_error *error);

/* Replaces `held` with exactly that rank's manifest, with the same indices. */
WSYNC_MUST_USE wsync_status shard_map_holdings(const shard_map *self, size_t rank, manifest *held,
                                               wsync_error *error);

/* Where to connect to a rank, for a consumer that reached rank 0 at `first`. If the rank's endpoint
 * has the host *, the rank is on rank 0's host, so the host of `first` is used. */
void shard_map_endpoint(const shard_map *self, size_t rank, const char *first,
                        char endpoint[SETTINGS_TEXT_BYTES]);

void shard_map_clear(shard_map *self);
void shard_map_destroy(shard_map *self);

/* Building, for decoders; the arguments may come from a peer. Each rank is followed by the classes
 * and entries of its name list, unless it is `like` an earlier rank, and then by its regions. */
WSYNC_MUST_USE wsync_status shard_map_add_rank(shard_map *self, shard_map_rank_info info,
                                               span endpoint, uint32_t like, wsync_error *error);
WSYNC_MUST_USE wsync_status shard_map_add_class(shard_map *self, wsync_dtype dtype, int ndim,
                                                const int64_t *shape, wsync_error *error);
WSYNC_MUST_USE wsync_status shard_map_add_entry(shard_map *self, span name, uint32_t class_index,
                                                uint32_t original, wsync_error *error);
WSYNC_MUST_USE wsync_status shard_map_add_region(shard_map *self, region part, wsync_error *error);
/* Regions that overlap without being identical are WSYNC_ERR_MISMATCH. */
WSYNC_MUST_USE wsync_status shard_map_finish(shard_map *self, wsync_error *error);

#endif

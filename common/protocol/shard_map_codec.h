/* A shard map as it travels: a header, and for each rank its record and then, unless it is like an
 * earlier rank, its name list. docs/internals/protocol-shards.md gives the fields. */
#ifndef COMMON_PROTOCOL_SHARD_MAP_CODEC_H
#define COMMON_PROTOCOL_SHARD_MAP_CODEC_H

#include "common/shard/shard_map.h"

#define SHARD_MAP_MAX_BYTES (UINT64_C(256) << 20)

/* Replaces the shard map. The input is not trusted, and is not needed afterwards. What is malformed
 * or past a limit is WSYNC_ERR_PROTOCOL, and ranks that contradict each other
 * WSYNC_ERR_MISMATCH. */
WSYNC_MUST_USE wsync_status shard_map_decode(shard_map *self, span encoded, wsync_error *error);

/* Replaces both blobs. Ranks whose name lists have the same bytes need to send only one. */
WSYNC_MUST_USE wsync_status shard_map_encode_holdings(const manifest *held, blob *name_list,
                                                      blob *regions, wsync_error *error);

/* Both append. `like` is an earlier rank with the same name list, or NO_RANK if the name list
 * follows. */
WSYNC_MUST_USE wsync_status shard_map_encode_header(size_t rank_count, blob *out,
                                                    wsync_error *error);
WSYNC_MUST_USE wsync_status shard_map_encode_rank(const shard_map_rank_info *info, uint32_t like,
                                                  span regions, blob *out, wsync_error *error);

#endif

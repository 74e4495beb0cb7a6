/* The pieces that a consumer asks of one rank, as they travel. docs/internals/protocol-shards.md
 * gives the format. */
#ifndef COMMON_PROTOCOL_PIECE_CODEC_H
#define COMMON_PROTOCOL_PIECE_CODEC_H

#include "common/shard/piece_list.h"

/* Appends each of its ranks' lists, of at least one byte, to by_rank[rank]. Consumers that want the
 * same give the same bytes. */
WSYNC_MUST_USE wsync_status shared_list_encode(const shared_list *self, blob *by_rank,
                                               wsync_error *error);

/* Replaces the list. The input is not trusted: each piece must lie in its entry of `held`, and be
 * all of it if the dtype is narrower than a byte. Anything else is WSYNC_ERR_PROTOCOL, and leaves
 * the list empty. */
WSYNC_MUST_USE wsync_status piece_list_decode(piece_list *self, const manifest *held, span encoded,
                                              wsync_error *error);

#endif

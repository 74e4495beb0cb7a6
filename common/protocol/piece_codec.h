/* The pieces that a consumer asks of one rank, as they travel. docs/protocol-shards.md gives the
 * format. */
#ifndef COMMON_PROTOCOL_PIECE_CODEC_H
#define COMMON_PROTOCOL_PIECE_CODEC_H

#include "common/shard/source_choice.h"

/* Appends at least one byte. Lists with the same pieces give the same bytes. */
WSYNC_MUST_USE wsync_status piece_list_encode(const piece_list *self, blob *out,
                                              wsync_error *error);

/* Replaces the list. The input is not trusted: each piece must lie in its entry of `held`, and be
 * all of it if the dtype is narrower than a byte. Anything else is WSYNC_ERR_PROTOCOL, and leaves
 * the list empty. */
WSYNC_MUST_USE wsync_status piece_list_decode(piece_list *self, const manifest *held, span encoded,
                                              wsync_error *error);

#endif

/* A delta: the changes of one chunk as they travel. docs/internals/deltas.md gives the format. */
#ifndef COMMON_DELTA_DELTA_H
#define COMMON_DELTA_DELTA_H

#include "common/delta/delta_codec.h"

/* Sets *size to 0 if the delta would take more than `room` bytes. `pool` may be NULL. */
WSYNC_MUST_USE wsync_status delta_encode(delta_codec *self, const delta_layout *layout,
                                         delta_changes changes, copy_pool *pool, char *delta,
                                         uint64_t room, uint64_t *size, wsync_error *error);

/* The delta is not trusted: a damaged one is WSYNC_ERR_CORRUPT. It writes only within the layout's
 * counts and runs, and after a success every position lies within its tile. */
WSYNC_MUST_USE wsync_status delta_decode(delta_codec *self, const delta_layout *layout, span delta,
                                         copy_pool *pool, delta_changes changes,
                                         wsync_error *error);

#endif

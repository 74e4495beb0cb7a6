/* Shards that are numbered in their names, such as model-00002-of-00005.safetensors. */
#ifndef CHECKPOINT_CHECKPOINT_NUMBERING_H
#define CHECKPOINT_CHECKPOINT_NUMBERING_H

#include "common/base/error.h"

/* Fails if the shards that an index lists leave out a number. `names` are relative to `folder`, and
 * sorted by strverscmp. */
WSYNC_MUST_USE wsync_status checkpoint_numbering_check(const char *index_path, const char *folder,
                                                       const char *const *names, size_t count,
                                                       wsync_error *error);

#endif

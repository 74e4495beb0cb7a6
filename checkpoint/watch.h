/* Follows a path beside a trainer, and returns each new checkpoint once it is complete.
 * docs/internals/command-line.md gives the rule. One thread at a time; no call waits for a save. */
#ifndef CHECKPOINT_WATCH_H
#define CHECKPOINT_WATCH_H

#include "checkpoint/checkpoint.h"
#include "common/base/clock.h"

/* How long a checkpoint's files must have stayed as they are, and how long where the system cannot
 * say whether a writer still has them open. */
#define WATCH_QUIET (200 * MILLISECOND)
#define WATCH_QUIET_UNKNOWN_WRITERS (3 * SECOND)

typedef struct watch watch;

/* `path` need not exist yet. A checkpoint in a subfolder named for a step has that step as its
 * version; any other has the one after the last, or `first_version`. */
WSYNC_MUST_USE wsync_status watch_create(const char *path, int64_t first_version, watch **result,
                                         wsync_error *error);
void watch_destroy(watch *self);

/* Sets *found, which the caller closes, to the latest complete checkpoint that is new, or to NULL.
 * Earlier ones are skipped. It limits its own rate, and fails only when memory runs out. */
WSYNC_MUST_USE wsync_status watch_poll(watch *self, int64_t now, checkpoint **found,
                                       int64_t *version, wsync_error *error);

/* Whether a poll has seen the files of the checkpoint last returned change since then. */
bool watch_is_stale(const watch *self);

/* The checkpoint last returned, opened again for a consumer that lacks it. NULL unless it was
 * delivered, is complete, and has the same weights as then. It limits its own rate. */
checkpoint *watch_reopen(watch *self, int64_t now, int64_t *version);

/* The checkpoint last returned was not delivered. Unless a later one comes first, it is returned
 * again with the same version, after a delay that doubles each time up to a minute. */
void watch_retry(watch *self, int64_t now);

#endif

/* What the Python extension needs of a consumer beyond the public calls: its frameworks must be
 * told of a write, another thread may give a tensor other memory while the old is being written,
 * and a borrowed tensor outlives an abort. */
#ifndef CONSUMER_LANGUAGE_BINDING_H
#define CONSUMER_LANGUAGE_BINDING_H

#include <weightsync/weightsync.h>

/* Both are called on the caller's thread, with no lock held. */
typedef struct apply_hooks {
    void (*queued)(void *context); /* every write has been, and a GPU may still be at work */
    wsync_status (*written)(void *context, wsync_error *error); /* a failure ends the update */
    void *context;
} apply_hooks;

/* wsync_update_apply, with optional `hooks`. */
WSYNC_MUST_USE wsync_status update_apply_with(wsync_update *update, wsync_stream stream,
                                              const apply_hooks *hooks, wsync_error *error);

/* While a borrowed batch `is_lent`, its memory stays mapped even if the update ends. The loan must
 * end before the next batch or poll, a release and the close. Any thread. */
void consumer_lend(wsync_consumer *consumer, bool is_lent);

#endif

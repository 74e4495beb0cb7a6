/* What the Python extension needs of a consumer beyond the public calls: its frameworks must be
 * told of a write, another thread may give a tensor other memory while the old is being written,
 * and a borrowed tensor outlives an abort. */
#ifndef CONSUMER_LANGUAGE_BINDING_H
#define CONSUMER_LANGUAGE_BINDING_H

#include <weightsync/weightsync.h>

/* It runs on the caller's thread, with no lock held, once the host's writes are done and a GPU's
 * are queued. So its time passes while that GPU works. A failure ends the update. */
typedef struct write_hook {
    wsync_status (*run)(void *context, wsync_error *error); /* NULL for none */
    void *context;
} write_hook;

WSYNC_MUST_USE wsync_status update_apply_with(wsync_update *update, wsync_stream stream,
                                              write_hook hook, wsync_error *error);

/* While a borrowed batch `is_lent`, its memory stays mapped even if the update ends. The loan must
 * end before the next batch or poll, a release and the close. Any thread. */
void consumer_lend(wsync_consumer *consumer, bool is_lent);

#endif

/* Taking an update as a delta: showing that the destinations hold its base, and changing them in
 * place. None of these is called with the event loop's lock held. */
#ifndef CONSUMER_TRANSFER_PATCHING_H
#define CONSUMER_TRANSFER_PATCHING_H

#include "common/delta/delta.h"
#include "common/delta/delta_buffer.h"
#include "consumer/input/connection.h"

typedef struct target_list {
    delta_target *targets;
    size_t count;
    size_t capacity;
} target_list;

/* Starts zeroed. */
typedef struct patching {
    /* The last update that was applied: rank 0's numbers, and the consumer's `binding_generation`
     * then. */
    uint64_t epoch;
    uint64_t update;
    uint64_t binding_generation;
    const char *obstacle; /* static text: why its destinations cannot be patched; or NULL */
    wsync_error changed;  /* what rereading them found */

    delta_layout layout;
    delta_codec codec;
    delta_buffer room;
    target_list on_host;
    target_list on_gpu;
} patching;

/* Once the connection's route is chosen: sets its `claim`, which may take a reading of the
 * destinations.
 */
WSYNC_MUST_USE wsync_status patching_claim(wsync_update *update, connection *from,
                                           wsync_stream stream, wsync_error *error);
/* Once an update has been applied, and what it received checked, before it is committed. */
WSYNC_MUST_USE wsync_status patching_record(wsync_update *update, wsync_error *error);

/* In place of unpacking the chunk that the connection has just started, if it came as a patch. It
 * then rereads what it has patched, so the digests are of the whole new version, as if that had
 * come. */
WSYNC_MUST_USE wsync_status patching_apply(wsync_update *update, connection *from, byte_range range,
                                           wsync_error *error);

/* Frees its working memory. */
void patching_release(patching *self);

#endif

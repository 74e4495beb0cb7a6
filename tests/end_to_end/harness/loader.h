/* An engine's own loader: it keeps every tensor that it is handed, and judges them all at the end.
 *
 * Owned tensors are kept where they are. Borrowed ones are copied on the load's stream, without
 * waiting, as a framework's copy would be. */
#ifndef TESTS_END_TO_END_HARNESS_LOADER_H
#define TESTS_END_TO_END_HARNESS_LOADER_H

#include <weightsync/weightsync.h>

#include "tests/end_to_end/harness/catalog.h"

/* Starts zeroed. */
typedef struct loader {
    wsync_load_options options;
    const catalog *items;
    wsync_device device;
    int64_t version;
    char *kept;     /* on the device */
    char *expected; /* on the host: what `kept` must come to hold */
    char *compared; /* equal to `expected` only in the bytes that belong to an element */
    uint64_t capacity;
    uint64_t used;
    size_t next_item; /* all before it have come, or are not wanted */
    bool has_come[CATALOG_MOST_ITEMS];
} loader;

wsync_status loader_start(loader *self, const catalog *items, int64_t version, wsync_device device,
                          wsync_stream stream, bool owning, wsync_error *error);
void loader_destroy(loader *self);

/* Fails unless the batch has the next items that are not stale, in order, aligned and well
 * shaped. */
wsync_status loader_take(loader *self, const wsync_batch *batch, wsync_error *error);

/* Fails unless every item came, and every value that was kept is right. */
wsync_status loader_check(loader *self, wsync_error *error);

#endif

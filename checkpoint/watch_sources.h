/* The places where a watched path may gain a checkpoint, and when each last changed: the path
 * itself, and its subfolders that are named for a step. A scan reads no file. */
#ifndef CHECKPOINT_WATCH_SOURCES_H
#define CHECKPOINT_WATCH_SOURCES_H

#include "common/base/error.h"

#define WATCH_NO_STEP (-1)

typedef struct watch_source {
    char *path;
    int64_t step;       /* the number in a subfolder's name, or WATCH_NO_STEP */
    uint64_t signature; /* of its weights' and indexes' stamps; 0 if it has none */
    int64_t modified;   /* the latest among them, on the file system's clock */
    int64_t changed_at; /* the scan that first saw this signature */
    bool listed;        /* by the latest scan */
    /* A change sets `pending` and clears the other two. Otherwise only watch.c writes these
     * three. */
    bool pending;
    bool explained;
    int64_t try_at;
} watch_source;

/* Starts zeroed. The path itself is the first item. */
typedef struct watch_sources {
    watch_source *items;
    size_t count;
    size_t capacity;
} watch_sources;

/* Items may move. Fails only when memory runs out: what cannot be listed has no weights yet. */
WSYNC_MUST_USE wsync_status watch_sources_scan(watch_sources *self, const char *path, int64_t now,
                                               wsync_error *error);

/* NULL if there is none. */
watch_source *watch_sources_find(const watch_sources *self, const char *path);

/* Scans one source again, and gives whether it has changed. */
bool watch_source_examine(watch_source *source, int64_t now);

/* Whether `a` is the later checkpoint. */
bool watch_source_is_later(const watch_source *a, const watch_source *b);

void watch_sources_destroy(watch_sources *self);

#endif

/* The progress bar of produce and consume. */
#ifndef CLI_PROGRESS_H
#define CLI_PROGRESS_H

#include <weightsync/types.h>

/* Starts zeroed, but for the first two. */
typedef struct progress_bar {
    const char *waiting; /* shown until bytes move; ASCII, like the next */
    const char *moving;
    int64_t moving_since; /* 0 while waiting */
} progress_bar;

/* An observer whose context is a progress_bar. It also stops the call after Ctrl-C. */
bool progress_observer(void *context, const wsync_progress *progress);

#endif

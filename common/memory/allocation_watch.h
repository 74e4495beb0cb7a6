/* A thread that notices when GPU memory is freed or unmapped. CUDA tells nobody, so it keeps
 * asking. */
#ifndef COMMON_MEMORY_ALLOCATION_WATCH_H
#define COMMON_MEMORY_ALLOCATION_WATCH_H

#include "common/device/device.h"

/* Called at most once, on the watch's thread. */
typedef struct freed_callback {
    void (*run)(void *context);
    void *context;
} freed_callback;

typedef struct allocation_watch allocation_watch;

/* The list must outlive it. */
WSYNC_MUST_USE wsync_status allocation_watch_start(allocation_watch **self,
                                                   const device_allocation *allocations,
                                                   size_t count, freed_callback on_freed,
                                                   wsync_error *error);
/* Waits for the callback, if that is running. Takes NULL. */
void allocation_watch_stop(allocation_watch *self);

#endif

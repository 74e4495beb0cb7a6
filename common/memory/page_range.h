/* A range of a GPU's addresses with pages in a row: one page of this process's own, or read-only
 * mappings of those that a page server offers. */
#ifndef COMMON_MEMORY_PAGE_RANGE_H
#define COMMON_MEMORY_PAGE_RANGE_H

#include "common/base/memory.h"
#include "common/device/device.h"
#include "common/memory/page_socket.h"

/* Starts zeroed. */
typedef struct page_range {
    wsync_device device;
    char *data;
    uint64_t size;
    uint64_t mapped; /* bytes, from its start */
} page_range;

/* Who maps another process's memory, and how long it may wait for that process. */
typedef struct mapper {
    wsync_device device;
    int64_t timeout;
    waiter *cancel; /* optional */
} mapper;

/* Both leave the range zeroed if they fail. The first rounds the size up. */
WSYNC_MUST_USE wsync_status page_range_allocate(page_range *self, wsync_device device,
                                                uint64_t size, wsync_error *error);
/* `sizes` has a uint64_t for each of the server's pages, and is not trusted. */
WSYNC_MUST_USE wsync_status page_range_map(page_range *self, const page_key *key, span sizes,
                                           mapper user, wsync_error *error);
/* Waits for the device's work. Leaves it zeroed. */
void page_range_close(page_range *self);

#endif

/* A GPU's allocations, and the operations on those that are pages. What backends.h says of all
 * operations holds for these. */
#ifndef COMMON_DEVICE_PAGES_H
#define COMMON_DEVICE_PAGES_H

#include "common/base/error.h"

/* What one call allocated. In a range that has several pages mapped, each page is an allocation. */
typedef struct device_allocation {
    void *base;
    uint64_t size;
    uint64_t id;  /* differs from that of any earlier allocation at the same address */
    bool is_page; /* it is shared by page_ops, and not by a device_handle */
} device_allocation;

/* A GPU's memory as pages, which are mapped into reserved ranges of addresses. A page lives for as
 * long as any process has a mapping or a descriptor of it. */
typedef struct page_ops {
    uint64_t unit; /* of sizes and addresses */
    wsync_status (*reserve)(wsync_device device, uint64_t size, void **range, wsync_error *error);
    /* Once nothing is mapped in it. */
    void (*free_range)(wsync_device device, void *range, uint64_t size);
    /* Maps a new page, for reading and writing. */
    wsync_status (*create)(wsync_device device, void *address, uint64_t size, wsync_error *error);
    /* The caller closes the descriptor. */
    wsync_status (*export_page)(wsync_device device, void *address, int *descriptor,
                                wsync_error *error);
    /* Maps it with no access. The caller still closes the descriptor. */
    wsync_status (*import_page)(wsync_device device, int descriptor, void *address, uint64_t size,
                                wsync_error *error);
    /* Both are for whole pages in a row. The second waits for the device's work. */
    wsync_status (*allow_reads)(wsync_device device, void *address, uint64_t size,
                                wsync_error *error);
    void (*unmap)(wsync_device device, void *address, uint64_t size);
} page_ops;

#endif

/* Private host memory that is pinned for a GPU, so that copies to and from it never block. */
#ifndef COMMON_MEMORY_PINNED_H
#define COMMON_MEMORY_PINNED_H

#include "common/device/device.h"

WSYNC_MUST_USE wsync_status pinned_allocate(wsync_device gpu, uint64_t size, void **memory,
                                            wsync_error *error);
/* The same, and gives its address for the GPU's kernels. */
WSYNC_MUST_USE wsync_status pinned_allocate_mapped(wsync_device gpu, uint64_t size, void **memory,
                                                   void **mapped, wsync_error *error);
/* `memory` may be NULL. */
void pinned_release(wsync_device gpu, void *memory);

#endif

/* The fake GPU's pages. Each is a System V segment, and its descriptor a file that names the
 * segment. Unlike CUDA's, the descriptor does not keep the memory, so tests count descriptors. */
#ifndef TESTS_SUPPORT_FAKE_PAGES_H
#define TESTS_SUPPORT_FAKE_PAGES_H

#include "tests/support/fake_gpu.h"

extern const page_ops fake_page_ops;

/* The device of the page around `pointer`, or WSYNC_CPU if this process has made none there. */
wsync_device fake_pages_find(const void *pointer, device_allocation *page);
/* Once: a forked child then has none of its parent's pages. */
void fake_pages_guard_forks(void);
void fake_pages_add_counts(fake_gpu_counts *counts);

#endif

/* CUDA's virtual memory management. Only CUDA builds have this. */
#ifndef COMMON_DEVICE_CUDA_PAGES_H
#define COMMON_DEVICE_CUDA_PAGES_H

#include "common/device/pages.h"

extern const page_ops cuda_page_ops;

/* `find_allocation` for memory of the device that has no cudaIpc handle. */
WSYNC_MUST_USE wsync_status cuda_find_page(wsync_device device, const void *pointer,
                                           device_allocation *page, wsync_error *error);
/* 0 if nothing is mapped there. */
uint64_t cuda_page_id(const void *pointer);

#endif

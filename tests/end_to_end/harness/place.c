#include "tests/end_to_end/harness/place.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "tests/support/testbed.h"

/* ---- Pages ---- */

enum {
    BYTES_IN_FIRST_PAGE = 1024
};

typedef struct paged_allocation {
    char *memory; /* NULL if the entry is vacant */
    char *range;
    uint64_t size; /* of the range */
} paged_allocation;

static paged_allocation paged[8];
static size_t paged_to_come;

static paged_allocation *find_paged(const char *memory) {
    for (size_t i = 0; i < COUNT_OF(paged); i++) {
        if (paged[i].memory == memory) {
            return &paged[i];
        }
    }
    return NULL;
}

static bool has_page(wsync_device device, const char *address) {
    device_allocation page;
    return device_gpus()->find_allocation(device, address, &page, NULL) == WSYNC_OK;
}

void place_use_pages(size_t count) {
    paged_to_come = count;
}

void place_give_back_pages(wsync_device device, const char *memory, int64_t offset) {
    const page_ops *ops = device_gpus()->pages;
    const paged_allocation *found = find_paged(memory);
    for (char *page = found->range; page < found->range + found->size; page += ops->unit) {
        bool is_meant = offset < 0 || (uint64_t)(memory + offset - page) < ops->unit;
        if (is_meant && has_page(device, page)) {
            ops->unmap(device, page, ops->unit);
        }
    }
}

wsync_status place_restore_pages(wsync_device device, const char *memory, wsync_error *error) {
    const page_ops *ops = device_gpus()->pages;
    const paged_allocation *found = find_paged(memory);
    for (char *page = found->range; page < found->range + found->size; page += ops->unit) {
        TRY(has_page(device, page) ? WSYNC_OK : ops->create(device, page, ops->unit, error));
    }
    return WSYNC_OK;
}

static wsync_status allocate_pages(wsync_device device, uint64_t size, char **memory,
                                   wsync_error *error) {
    const page_ops *ops = device_gpus()->pages;
    paged_allocation *made = find_paged(NULL);
    void *range = NULL;
    size = ops->unit + round_up(size, ops->unit);
    TRY(ops->reserve(device, size, &range, error));
    *memory = (char *)range + ops->unit - BYTES_IN_FIRST_PAGE;
    *made = (paged_allocation){*memory, range, size};
    return place_restore_pages(device, *memory, error);
}

/* ---- Any memory ---- */

wsync_status place_allocate(wsync_device device, uint64_t size, char **memory, wsync_error *error) {
    void *allocated = NULL;
    if (device == WSYNC_CPU) {
        allocated = aligned_alloc(256, round_up(size, 256));
    } else {
        TRY(device_check(device, error));
        if (paged_to_come > 0) {
            paged_to_come--;
            return allocate_pages(device, size, memory, error);
        }
        TRY(device_ops_of(device)->allocate(device, size, &allocated, error));
    }
    *memory = allocated;
    return allocated ? WSYNC_OK : error_no_memory(error);
}

void place_release(wsync_device device, char *memory) {
    if (device == WSYNC_CPU) {
        free(memory);
    } else if (memory && find_paged(memory)) {
        paged_allocation *found = find_paged(memory);
        place_give_back_pages(device, memory, -1);
        device_gpus()->pages->free_range(device, found->range, found->size);
        found->memory = NULL;
    } else if (memory) {
        device_ops_of(device)->release(device, memory);
    }
}

wsync_status place_stream_create(wsync_device device, wsync_stream *stream, wsync_error *error) {
    TRY(device_check(device, error));
    return device == WSYNC_CPU ? WSYNC_OK : device_gpus()->stream_create(device, stream, error);
}

void place_stream_destroy(wsync_device device, wsync_stream stream) {
    testbed_stream_destroy(device, stream);
}

wsync_status place_finish(wsync_device device, wsync_stream stream, wsync_error *error) {
    (void)error;
    testbed_synchronize(device, stream);
    return WSYNC_OK;
}

wsync_status place_queue_delay(wsync_device device, wsync_stream stream, int64_t duration,
                               wsync_error *error) {
    (void)error;
    if (device == WSYNC_CPU) {
        clock_sleep(duration);
    }
    testbed_queue_delay(device, stream, duration);
    return WSYNC_OK;
}

wsync_status place_queue_copy(wsync_device device, void *target, const void *source, uint64_t size,
                              wsync_stream stream, wsync_error *error) {
    return device_ops_of(device)->copy(device, target, source, size, stream, error);
}

wsync_status place_copy_now(wsync_device device, void *target, const void *source, uint64_t size,
                            wsync_error *error) {
    (void)error;
    testbed_write(device, target, source, size);
    return WSYNC_OK;
}

#include "common/memory/pinned.h"

#include <unistd.h>

#include "common/base/memory.h"

wsync_status pinned_allocate(wsync_device gpu, uint64_t size, void **memory, wsync_error *error) {
    void *mapped = NULL;
    return pinned_allocate_mapped(gpu, size, memory, &mapped, error);
}

wsync_status pinned_allocate_mapped(wsync_device gpu, uint64_t size, void **memory, void **mapped,
                                    wsync_error *error) {
    const device_ops *host = device_ops_of(WSYNC_CPU);
    size = round_up(size, (uint64_t)sysconf(_SC_PAGESIZE));
    void *allocated = NULL;
    TRY(host->allocate(WSYNC_CPU, size, &allocated, error));
    wsync_status status = device_ops_of(gpu)->pin(gpu, allocated, size, mapped, error);
    if (status != WSYNC_OK) {
        host->release(WSYNC_CPU, allocated);
        return status;
    }
    *memory = allocated;
    return WSYNC_OK;
}

void pinned_release(wsync_device gpu, void *memory) {
    if (memory != NULL) {
        device_ops_of(gpu)->unpin(gpu, memory);
        device_ops_of(WSYNC_CPU)->release(WSYNC_CPU, memory);
    }
}

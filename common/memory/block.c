#include "common/memory/block.h"

#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/memory.h"

/* Not from the host device, whose memory is made for sharing, and limited by the system. */
static wsync_status map_private(uint64_t size, void **memory, wsync_error *error) {
    *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*memory == MAP_FAILED) {
        return error_set(error, WSYNC_ERR_OUT_OF_MEMORY,
                         "cannot allocate %" PRIu64 " bytes of host memory", size);
    }
    /* A data loader's workers would otherwise keep the old version of every page. */
    (void)madvise(*memory, size, MADV_DONTFORK);
    (void)madvise(*memory, size, MADV_HUGEPAGE);
    return WSYNC_OK;
}

wsync_status block_allocate(memory_block *self, wsync_device device, uint64_t size,
                            wsync_error *error) {
    void *memory = NULL;
    size = round_up(size, (uint64_t)sysconf(_SC_PAGESIZE));
    TRY(device == WSYNC_CPU ? map_private(size, &memory, error)
                            : device_ops_of(device)->allocate(device, size, &memory, error));
    *self = (memory_block){.device = device, .data = memory, .size = size};
    return WSYNC_OK;
}

wsync_status block_allocate_for_readers(memory_block *self, wsync_device device, uint64_t size,
                                        wsync_error *error) {
    page_range page = {0};
    if (device == WSYNC_CPU || page_range_allocate(&page, device, size, NULL) != WSYNC_OK) {
        return block_allocate(self, device, size, error);
    }
    *self = (memory_block){.device = device, .data = page.data, .size = page.size, .page = page};
    return WSYNC_OK;
}

wsync_status block_pin(memory_block *self, wsync_device gpu, wsync_error *error) {
    if (self->mapped == NULL) {
        void *mapped = NULL;
        TRY(device_ops_of(gpu)->pin(gpu, self->data, self->size, &mapped, error));
        self->mapped = mapped;
        self->pinned_for = gpu;
    }
    return WSYNC_OK;
}

wsync_status block_allocate_pinned(memory_block *self, wsync_device gpu, uint64_t size,
                                   wsync_error *error) {
    TRY(self->data == NULL ? block_allocate(self, WSYNC_CPU, size, error) : WSYNC_OK);
    return block_pin(self, gpu, error);
}

void block_free(memory_block *self) {
    if (self->mapped != NULL) {
        device_ops_of(self->pinned_for)->unpin(self->pinned_for, self->data);
    }
    if (self->page.data != NULL) {
        page_range_close(&self->page);
    } else if (self->data != NULL && self->device == WSYNC_CPU) {
        (void)munmap(self->data, self->size);
    } else if (self->data != NULL) {
        device_ops_of(self->device)->release(self->device, self->data);
    }
    *self = (memory_block){0};
}

#include "cli/trial/floor.h"

#include <stdlib.h>

#include "cli/trial/median.h"
#include "common/base/memory.h"
#include "common/device/device.h"

/* Pinning is slow and scarce, so more bytes than this go through the same buffer again. */
#define MOST_PINNED_BYTES (UINT64_C(1) << 30)
#define LARGEST_PAGE 65536
#define LONGEST_COPY (60 * SECOND)

enum {
    TIMED_COPIES = 5
};

typedef struct buffer {
    wsync_device device;
    void *memory;
    bool pinned;
} buffer;

typedef struct copier {
    wsync_device device; /* that does the copying */
    const device_ops *ops;
    device_fence *fence;
    uint64_t buffer_bytes;
    buffer source;
    buffer target;
} copier;

const char *floor_method(wsync_device source, wsync_device target) {
    if (source == WSYNC_CPU) {
        return target == WSYNC_CPU ? "one thread's memcpy" : "cudaMemcpy from pinned memory";
    }
    return target == WSYNC_CPU ? "cudaMemcpy to pinned memory" : "one cudaMemcpy, device to device";
}

static wsync_status buffer_allocate(const copier *self, buffer *end, wsync_error *error) {
    uint64_t size = round_up(self->buffer_bytes, LARGEST_PAGE);
    if (end->device != WSYNC_CPU) {
        return self->ops->allocate(end->device, size, &end->memory, error);
    }
    end->memory = aligned_alloc(LARGEST_PAGE, size);
    if (!end->memory) {
        return error_no_memory(error);
    }
    /* Pages that were never written are all one page of zeros, which would stay in the cache. */
    memset(end->memory, 1, size);
    if (self->device != WSYNC_CPU) {
        void *mapped = NULL;
        TRY(self->ops->pin(self->device, end->memory, size, &mapped, error));
        end->pinned = true;
    }
    return WSYNC_OK;
}

static void buffer_release(const copier *self, const buffer *end) {
    if (end->pinned) {
        self->ops->unpin(self->device, end->memory);
    }
    if (end->device == WSYNC_CPU) {
        free(end->memory);
    } else if (end->memory) {
        self->ops->release(end->device, end->memory);
    }
}

static wsync_status time_copy(const copier *self, uint64_t bytes, double *seconds,
                              wsync_error *error) {
    int64_t start = clock_now();
    for (uint64_t done = 0; done < bytes; done += self->buffer_bytes) {
        TRY(self->ops->copy(self->device, self->target.memory, self->source.memory,
                            SMALLER(bytes - done, self->buffer_bytes), NULL, error));
    }
    TRY(self->ops->fence_record(self->device, self->fence, NULL, error));
    /* Spins, since a sleep would lengthen the floor and flatter whatever is compared with it. */
    for (bool passed = false; !passed;) {
        TRY(self->ops->fence_query(self->device, self->fence, &passed, error));
        if (!passed && clock_now() - start > LONGEST_COPY) {
            return error_set(error, WSYNC_ERR_TIMEOUT, "a plain copy did not finish");
        }
    }
    *seconds = clock_seconds(clock_now() - start);
    return WSYNC_OK;
}

static wsync_status time_copies(copier *self, uint64_t bytes, double *seconds, wsync_error *error) {
    TRY(buffer_allocate(self, &self->source, error));
    TRY(buffer_allocate(self, &self->target, error));
    double times[1 + TIMED_COPIES];
    for (size_t i = 0; i < COUNT_OF(times); i++) {
        TRY(time_copy(self, bytes, &times[i], error));
    }
    *seconds = median_of(times + 1, TIMED_COPIES);
    return WSYNC_OK;
}

wsync_status floor_measure(wsync_device source, wsync_device target, uint64_t bytes,
                           double *seconds, wsync_error *error) {
    wsync_device device = source == WSYNC_CPU ? target : source;
    bool crosses_bus = (source == WSYNC_CPU) != (target == WSYNC_CPU);
    copier self = {
        .device = device,
        .ops = device_ops_of(device),
        .buffer_bytes = crosses_bus ? SMALLER(bytes, MOST_PINNED_BYTES) : bytes,
        .source.device = source,
        .target.device = target,
    };
    TRY(self.ops->fence_create(device, &self.fence, error));
    wsync_status status = time_copies(&self, bytes, seconds, error);
    buffer_release(&self, &self.target);
    buffer_release(&self, &self.source);
    self.ops->fence_destroy(device, self.fence);
    return status;
}

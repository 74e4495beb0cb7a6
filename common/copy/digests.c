#include "common/copy/digests.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/memory/pinned.h"

/* The GPU's sums are allocated and zeroed this many at a time, not once for each added tensor. */
#define GPU_STEP 8192

void digests_reset(digests *self) {
    self->count = 0;
    self->gpu_count = 0;
    self->fetched_count = 0;
}

wsync_status digests_extend(digests *self, size_t count, wsync_error *error) {
    if (count > self->count) {
        if (!array_reserve(&self->sums, &self->capacity, count, sizeof(*self->sums))) {
            return error_no_memory(error);
        }
        memset(self->sums + self->count, 0, (count - self->count) * sizeof(*self->sums));
        self->count = count;
    }
    return WSYNC_OK;
}

bool digests_outgrow_gpu(const digests *self) {
    return self->gpu_count > 0 && self->count > self->gpu_capacity;
}

static void release_gpu_part(digests *self) {
    if (self->on_gpu != NULL) {
        device_ops_of(self->gpu)->release(self->gpu, self->on_gpu);
    }
    pinned_release(self->gpu, self->fetched);
    self->on_gpu = NULL;
    self->fetched = NULL;
    self->gpu_capacity = 0;
    self->gpu_count = 0;
}

wsync_status digests_on_gpu(digests *self, wsync_device gpu, wsync_stream stream,
                            uint64_t **address, wsync_error *error) {
    const device_ops *ops = device_ops_of(gpu);
    if (self->count > self->gpu_capacity) {
        release_gpu_part(self);
        size_t capacity = round_up(self->count * 2, GPU_STEP);
        void *memory = NULL;
        self->gpu = gpu;
        TRY(ops->allocate(gpu, capacity * sizeof(uint64_t), &memory, error));
        self->on_gpu = memory;
        TRY(pinned_allocate(gpu, capacity * sizeof(uint64_t), &memory, error));
        self->fetched = memory;
        self->gpu_capacity = capacity;
    }
    if (self->count > self->gpu_count) {
        size_t count = round_up(self->count, GPU_STEP);
        TRY(ops->zero(gpu, self->on_gpu + self->gpu_count,
                      (count - self->gpu_count) * sizeof(uint64_t), stream, error));
        self->gpu_count = count;
    }
    *address = self->on_gpu;
    return WSYNC_OK;
}

wsync_status digests_fetch(digests *self, wsync_stream stream, wsync_error *error) {
    self->fetched_count = SMALLER(self->count, self->gpu_count);
    self->gpu_count = 0;
    if (self->fetched_count == 0) {
        return WSYNC_OK;
    }
    return device_ops_of(self->gpu)->copy(self->gpu, self->fetched, self->on_gpu,
                                          self->fetched_count * sizeof(uint64_t), stream, error);
}

void digests_merge(digests *self) {
    for (size_t i = 0; i < self->fetched_count; i++) {
        self->sums[i] += self->fetched[i];
    }
    self->fetched_count = 0;
}

void digests_destroy(digests *self) {
    release_gpu_part(self);
    free(self->sums);
    *self = (digests){0};
}

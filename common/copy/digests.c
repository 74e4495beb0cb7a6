#include "common/copy/digests.h"

#include <stdlib.h>

#include "common/base/memory.h"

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
    block_free(&self->on_gpu);
    block_free(&self->fetched);
    self->gpu_capacity = 0;
    self->gpu_count = 0;
}

wsync_status digests_on_gpu(digests *self, wsync_device gpu, wsync_stream stream,
                            uint64_t **address, wsync_error *error) {
    const device_ops *ops = device_ops_of(gpu);
    if (self->count > self->gpu_capacity) {
        release_gpu_part(self);
        size_t capacity = round_up(self->count * 2, GPU_STEP);
        self->gpu = gpu;
        TRY(block_allocate(&self->on_gpu, gpu, capacity * sizeof(uint64_t), error));
        TRY(block_allocate_pinned(&self->fetched, gpu, capacity * sizeof(uint64_t), error));
        self->gpu_capacity = capacity;
    }
    *address = (uint64_t *)self->on_gpu.data;
    if (self->count > self->gpu_count) {
        size_t count = round_up(self->count, GPU_STEP);
        TRY(ops->zero(gpu, *address + self->gpu_count, (count - self->gpu_count) * sizeof(uint64_t),
                      stream, error));
        self->gpu_count = count;
    }
    return WSYNC_OK;
}

wsync_status digests_fetch(digests *self, wsync_stream stream, wsync_error *error) {
    self->fetched_count = SMALLER(self->count, self->gpu_count);
    self->gpu_count = 0;
    if (self->fetched_count == 0) {
        return WSYNC_OK;
    }
    return device_ops_of(self->gpu)->copy(self->gpu, self->fetched.data, self->on_gpu.data,
                                          self->fetched_count * sizeof(uint64_t), stream, error);
}

void digests_merge(digests *self) {
    for (size_t i = 0; i < self->fetched_count; i++) {
        self->sums[i] += ((const uint64_t *)self->fetched.data)[i];
    }
    self->fetched_count = 0;
}

void digests_destroy(digests *self) {
    release_gpu_part(self);
    free(self->sums);
    *self = (digests){0};
}

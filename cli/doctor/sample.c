#include "cli/doctor/sample.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/device/device.h"

#define LONGEST_COPY (30 * SECOND)

wsync_status sample_create(sample *self, wsync_device device, uint64_t bytes, wsync_error *error) {
    *self = (sample){.view = WSYNC_VIEW_INIT, .words = (int64_t)(bytes / sizeof(uint64_t))};
    self->view.name = "sample";
    self->view.dtype = WSYNC_UINT64;
    self->view.device = device;
    self->view.ndim = 1;
    self->view.shape = &self->words;
    TRY(device_check(device, error));
    self->image = malloc(bytes);
    if (self->image == NULL) {
        return error_no_memory(error);
    }
    if (device == WSYNC_CPU) {
        self->view.data = self->image;
        return WSYNC_OK;
    }
    return device_ops_of(device)->allocate(device, bytes, &self->view.data, error);
}

void sample_destroy(sample *self) {
    if (self->view.device != WSYNC_CPU && self->view.data != NULL) {
        device_ops_of(self->view.device)->release(self->view.device, self->view.data);
    }
    free(self->image);
    *self = (sample){0};
}

static uint64_t word_at(uint64_t seed, int64_t index) {
    return hash_mix(seed + (uint64_t)index);
}

static wsync_status copy(const sample *self, void *target, const void *source, wsync_error *error) {
    wsync_device device = self->view.device;
    if (target == source) {
        return WSYNC_OK;
    }
    TRY(device_ops_of(device)->copy(device, target, source,
                                    (uint64_t)self->words * sizeof(uint64_t), NULL, error));
    return device_wait_for_stream(device, NULL, LONGEST_COPY, NULL, error);
}

wsync_status sample_fill(sample *self, uint64_t seed, wsync_error *error) {
    for (int64_t i = 0; i < self->words; i++) {
        self->image[i] = word_at(seed, i);
    }
    return copy(self, self->view.data, self->image, error);
}

wsync_status sample_check(sample *self, uint64_t seed, wsync_error *error) {
    TRY(copy(self, self->image, self->view.data, error));
    int64_t wrong = 0;
    for (int64_t i = 0; i < self->words; i++) {
        wrong += self->image[i] != word_at(seed, i);
    }
    return wrong == 0 ? WSYNC_OK
                      : error_set(error, WSYNC_ERR_CORRUPT,
                                  "%" PRId64 " of %" PRId64 " words differ from those sent", wrong,
                                  self->words);
}

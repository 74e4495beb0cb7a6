#include "common/transport/direct/direct_fp8.h"

bool direct_fp8_fits(const manifest *tensors, size_t index) {
    region held = manifest_region(tensors, index);
    if (held.ndim < 2 || index + 1 == tensors->count ||
        blocks_are_cut(held, manifest_whole_shape(tensors, index))) {
        return false;
    }
    blocks owned = blocks_owned(held);
    return tensors->entries[index + 1].dtype == WSYNC_FLOAT32 &&
           regions_equal(manifest_region(tensors, index + 1), blocks_region(&owned));
}

wsync_status direct_fp8_allocate(route *self, const manifest *tensors, wsync_error *error) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        if (direct_is_scales(self->sources, tensors, i) &&
            __builtin_add_overflow(bytes, tensors->entries[i].bytes, &bytes)) {
            return error_set(error, WSYNC_ERR_PROTOCOL, "the scales take more than 2^64 bytes");
        }
    }
    if (bytes == 0) {
        return WSYNC_OK;
    }
    TRY(device_ops_of(self->device)->allocate(self->device, bytes, &self->scales, error));
    char *next = self->scales;
    for (size_t i = 0; i < tensors->count; i++) {
        if (direct_is_scales(self->sources, tensors, i)) {
            self->sources[i].data = next;
            next += tensors->entries[i].bytes;
        }
    }
    return WSYNC_OK;
}

plan_fp8 direct_fp8_of(const route *self, const manifest *tensors, size_t index) {
    const wsync_view *source = &self->sources[index];
    if (direct_is_scales(self->sources, tensors, index)) {
        return (plan_fp8){(uintptr_t)source->data, FP8_FUSED, source - 1,
                          manifest_region(tensors, index - 1)};
    }
    return blocks_are_made(source->dtype, tensors->entries[index].dtype)
               ? (plan_fp8){.scales = (uintptr_t)source[1].data, .pass = FP8_FUSED}
               : (plan_fp8){0};
}

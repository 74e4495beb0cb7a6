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

wsync_status direct_fp8_allocate(wsync_view *sources, const manifest *tensors, wsync_device gpu,
                                 void **scales, wsync_error *error) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        if (direct_is_scales(sources, tensors, i) &&
            __builtin_add_overflow(bytes, tensors->entries[i].bytes, &bytes)) {
            return error_set(error, WSYNC_ERR_PROTOCOL, "the scales take more than 2^64 bytes");
        }
    }
    if (bytes == 0) {
        return WSYNC_OK;
    }
    TRY(device_ops_of(gpu)->allocate(gpu, bytes, scales, error));
    char *next = *scales;
    for (size_t i = 0; i < tensors->count; i++) {
        if (direct_is_scales(sources, tensors, i)) {
            sources[i].data = next;
            next += tensors->entries[i].bytes;
        }
    }
    return WSYNC_OK;
}

plan_fp8 direct_fp8_of(const wsync_view *sources, const manifest *tensors, size_t index) {
    const wsync_view *source = &sources[index];
    if (direct_is_scales(sources, tensors, index)) {
        return (plan_fp8){(uintptr_t)source->data, FP8_FUSED, source - 1,
                          manifest_region(tensors, index - 1)};
    }
    return blocks_are_made(source->dtype, tensors->entries[index].dtype)
               ? (plan_fp8){.scales = (uintptr_t)source[1].data, .pass = FP8_FUSED}
               : (plan_fp8){0};
}

/* Quantised tensors over cuda-direct. The producer shares only the floats. A consumer quantises
 * them as it copies, into a table of scales of its own, and copies the scales from there. */
#ifndef COMMON_TRANSPORT_DIRECT_DIRECT_FP8_H
#define COMMON_TRANSPORT_DIRECT_DIRECT_FP8_H

#include "common/device/device.h"
#include "common/plan/plan.h"

/* Whether the entry is the scales of the one before it. `held` are the producer's views, of which
 * the earlier ones must be known. */
static inline bool direct_is_scales(const wsync_view *held, const manifest *tensors, size_t index) {
    return index > 0 && blocks_are_made(held[index - 1].dtype, tensors->entries[index - 1].dtype);
}

/* Whether a consumer can quantise this entry alone, and the next one is shaped as its scales. */
bool direct_fp8_fits(const manifest *tensors, size_t index);

/* Points the `sources` that are scales into one new allocation, *scales, which the caller frees. */
WSYNC_MUST_USE wsync_status direct_fp8_allocate(wsync_view *sources, const manifest *tensors,
                                                wsync_device gpu, void **scales,
                                                wsync_error *error);

/* Zeroed for an entry that is neither quantised nor scales. */
plan_fp8 direct_fp8_of(const wsync_view *sources, const manifest *tensors, size_t index);

#endif

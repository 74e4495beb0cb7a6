/* Quantised tensors over cuda-direct. The producer shares only the floats. A consumer quantises
 * them as it copies, into a table of scales of its own, and copies the scales from there. */
#ifndef COMMON_TRANSPORT_DIRECT_DIRECT_FP8_H
#define COMMON_TRANSPORT_DIRECT_DIRECT_FP8_H

#include "common/transport/transport.h"

/* Whether the entry is the scales of the one before it. `held` are the producer's views, of which
 * the earlier ones must be known. */
static inline bool direct_is_scales(const wsync_view *held, const manifest *tensors, size_t index) {
    return index > 0 && blocks_are_made(held[index - 1].dtype, tensors->entries[index - 1].dtype);
}

/* Whether a consumer can quantise this entry alone, and the next one is shaped as its scales. */
bool direct_fp8_fits(const manifest *tensors, size_t index);

/* Once the route has its sources: gives those of scales their memory. */
WSYNC_MUST_USE wsync_status direct_fp8_allocate(route *self, const manifest *tensors,
                                                wsync_error *error);

/* Zeroed for an entry that is neither quantised nor scales. */
plan_fp8 direct_fp8_of(const route *self, const manifest *tensors, size_t index);

#endif

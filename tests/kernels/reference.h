/* What the copy kernels must compute, written one element at a time and sharing no code with
 * them. */
#ifndef TESTS_KERNELS_REFERENCE_H
#define TESTS_KERNELS_REFERENCE_H

#include "kernels/copy.h"

unsigned reference_size(copy_type type);

uint64_t reference_cast(uint64_t bits, copy_type from, copy_type to);

/* The digest of bytes that lie at `offset` in their tensor. */
uint64_t reference_digest(const void *bytes, size_t size, uint64_t offset);

/* The box's addresses are offsets into `source` and `target`. */
void reference_copy(const copy_box *box, const uint8_t *source, uint8_t *target, uint64_t *digests);

#endif

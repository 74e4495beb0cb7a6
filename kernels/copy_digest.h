/* The digest's arithmetic, shared by both kernels.
 *
 * A tensor's row-major bytes are read as little-endian 32-bit words, and the digest is the sum of
 * each word times its weight. That is linear in the data, so any part of a word can add its share
 * alone, with the other bytes taken as zero. */
#ifndef KERNELS_COPY_DIGEST_H
#define KERNELS_COPY_DIGEST_H

#include "kernels/copy_records.h"

/* 2^64 divided by the golden ratio. The next word's key is one addition away. */
#define DIGEST_KEY_STEP UINT64_C(0x9E3779B97F4A7C15)

/* The key of the word that holds the byte at `offset` in the tensor. */
COPY_INLINE uint64_t digest_key(uint64_t offset) {
    return (offset / 4 + 1) * DIGEST_KEY_STEP;
}

/* Folding the key keeps weights from forming a progression, in which errors could cancel. The
 * weight is never zero and the product never wraps, so one changed word always shows. */
COPY_INLINE uint64_t digest_word(uint32_t word, uint64_t key) {
    uint32_t weight = ((uint32_t)key ^ (uint32_t)(key >> 32)) | 1U;
    return (uint64_t)word * weight;
}

/* `bits` holds an element of `size` bytes, and zeros above it. */
COPY_INLINE uint64_t digest_element(uint64_t bits, unsigned size, uint64_t position) {
    uint64_t offset = position * size;
    uint64_t key = digest_key(offset);
    uint64_t sum = digest_word((uint32_t)bits << (offset % 4 * 8), key);
    return size == 8 ? sum + digest_word((uint32_t)(bits >> 32), key + DIGEST_KEY_STEP) : sum;
}

#endif

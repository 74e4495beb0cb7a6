/* The CPU kernel's inner loops, once for each instruction set. All give identical results, and none
 * needs any alignment. */
#ifndef KERNELS_CPU_COPY_LOOPS_H
#define KERNELS_CPU_COPY_LOOPS_H

#include "kernels/copy_types.h"

typedef struct copy_loops {
    /* Stores that `bypass_cache` are ordered only by `fence`. */
    void (*move)(char *target, const char *source, size_t size, bool bypass_cache);
    /* The digest of bytes that lie at `offset` in their tensor. */
    uint64_t (*digest)(const char *source, size_t size, uint64_t offset);
    uint64_t (*move_and_digest)(char *target, const char *source, size_t size, bool bypass_cache,
                                uint64_t offset);
    /* Between two different float types. */
    void (*cast)(char *target, copy_type target_type, const char *source, copy_type source_type,
                 size_t count);
    /* Element `row` of the source's line `column` becomes element `column` of the target's line
     * `row`. A pitch is the bytes from one line to the next. */
    void (*transpose)(char *target, ptrdiff_t target_pitch, const char *source,
                      ptrdiff_t source_pitch, size_t rows, size_t columns, unsigned size);
    void (*fence)(void);
    /* The largest finite magnitude in dense rows. Here and below, `count` is at most FP8_BLOCK. */
    float (*fp8_largest)(const char *source, copy_type type, ptrdiff_t pitch, size_t rows,
                         size_t count);
    /* Multiplies floats by `factor`, and rounds them to e4m3. */
    void (*fp8_encode)(char *target, const char *source, copy_type type, size_t count,
                       float factor);
} copy_loops;

extern const copy_loops copy_portable_loops;

/* NULL if this processor lacks AVX2. */
const copy_loops *copy_avx2_loops(void);

/* The FP8 members of those two tables. */
float fp8_portable_largest(const char *source, copy_type type, ptrdiff_t pitch, size_t rows,
                           size_t count);
void fp8_portable_encode(char *target, const char *source, copy_type type, size_t count,
                         float factor);
float fp8_avx2_largest(const char *source, copy_type type, ptrdiff_t pitch, size_t rows,
                       size_t count);
void fp8_avx2_encode(char *target, const char *source, copy_type type, size_t count, float factor);

/* Copies `count` elements of `size` bytes; the steps are in bytes. */
void copy_elements(char *target, ptrdiff_t target_step, const char *source, ptrdiff_t source_step,
                   size_t count, unsigned size);

/* The digest of adjacent elements whose positions are `position_step` apart. */
uint64_t copy_digest_elements(const char *source, size_t count, unsigned size, uint64_t position,
                              uint64_t position_step);

/* Runs the batch's tiles from `first` up to `end`, and fences its stores. Threads may run different
 * tiles of one launch at once. The first is for a batch of plain copies only, and the second for
 * one of FP8 boxes only. */
void copy_run_tiles(const copy_launch *launch, const copy_loops *loops, uint64_t first,
                    uint64_t end);
void fp8_run_tiles(const copy_launch *launch, const copy_loops *loops, uint64_t first,
                   uint64_t end);

#endif

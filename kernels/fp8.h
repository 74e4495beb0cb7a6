/* Quantising to FP8 (e4m3) with one float32 scale for each block of 128 x 128 elements in the last
 * two dimensions. All arithmetic is float32, rounded to nearest even:
 *
 *     scale = max(largest finite magnitude in the block, 1e-10) / 448
 *     value = e4m3(clamp(x * (1 / scale), -448, 448)), or NaN (0x7F) if x is not finite
 *
 * A scale never falls as the magnitude rises. So the parts of a block may be measured apart, even
 * by different processes, and the largest of their scales is the block's.
 *
 * These boxes go into a copy table, and run with its launches. Those of a batch are complete before
 * its plain copies start, which may therefore read the scales. */
#ifndef KERNELS_FP8_H
#define KERNELS_FP8_H

#include "kernels/copy.h"
#include "kernels/fp8_types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Adds a box to the open batch. False if memory runs out. */
bool fp8_table_add(copy_table *table, const fp8_box *box);

#ifdef __cplusplus
}
#endif
#endif

/* The inner loop of the CPU's search for changes, once for each instruction set, and words. */
#ifndef KERNELS_CPU_DELTA_LOOPS_H
#define KERNELS_CPU_DELTA_LOOPS_H

#include <string.h>

#include "kernels/delta_types.h"

enum {
    /* What a lister may write: the most changes of any tile, and one more step's. */
    DELTA_LIST_ROOM = DELTA_TILE_BYTES / 3 + 128
};

/* Lists the positions of the words that differ, and gives their number. It may stop as soon as that
 * exceeds `most`. */
typedef uint32_t delta_lister(const char *fresh, const char *base, uint32_t words, uint32_t width,
                              uint32_t most, uint16_t *positions);

delta_lister delta_portable_list;
/* NULL if this processor lacks AVX2. */
delta_lister *delta_avx2_lister(void);

/* Searches the tiles from `first` up to `end`. */
void delta_find_tiles(const delta_search *search, delta_lister *list, uint64_t first, uint64_t end);

/* Calls an inline function with the width, its first argument, as a constant. */
#define DELTA_BY_WIDTH(function, width, ...)                                                       \
    ((width) == 2   ? function(2, __VA_ARGS__)                                                     \
     : (width) == 4 ? function(4, __VA_ARGS__)                                                     \
     : (width) == 1 ? function(1, __VA_ARGS__)                                                     \
                    : function(8, __VA_ARGS__))

COPY_INLINE uint64_t delta_load(const char *words, size_t index, uint32_t width) {
    uint64_t word = 0;
    memcpy(&word, words + index * width, width);
    return word;
}

COPY_INLINE void delta_store(char *words, size_t index, uint32_t width, uint64_t word) {
    memcpy(words + index * width, &word, width);
}

#endif

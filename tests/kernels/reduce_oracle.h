/* Inputs for allreduce, and the results that they must give. It works an element at a time, from
 * the definitions of the formats, and shares no code with the kernels. */
#ifndef TESTS_KERNELS_REDUCE_ORACLE_H
#define TESTS_KERNELS_REDUCE_ORACLE_H

#include <weightsync/collective.h>

typedef enum oracle_values {
    /* Every rank's low bits count, and another order of summing gives other bits. */
    ORACLE_ORDINARY,
    /* Any bits at all, with many zeros, subnormals, infinities and NaNs. */
    ORACLE_EXTREME,
    /* Small whole numbers, whose sum is exact in any order. */
    ORACLE_WHOLE
} oracle_values;

typedef struct oracle {
    wsync_dtype dtype;
    wsync_reduction reduction;
    oracle_values values;
    int ranks;
    uint64_t seed;
} oracle;

uint64_t oracle_hash(uint64_t seed, uint64_t index);

/* Elements repeat after a prime number of them, so that large tensors are cheap to make. */
void oracle_fill_input(const oracle *self, int rank, char *data, uint64_t count);

/* The index of the first element that is not the result, or `count`. */
uint64_t oracle_first_wrong(const oracle *self, const char *data, uint64_t count);

#endif

/* Makes one collective call on a member, and checks every byte of the result and those around it.
 * Inputs lie in the first half of the member's arena, and outputs in the second. */
#ifndef TESTS_COMMON_COLLECTIVE_EXERCISE_H
#define TESTS_COMMON_COLLECTIVE_EXERCISE_H

#include "tests/common/collective/team.h"
#include "tests/kernels/reduce_oracle.h"

typedef struct reduce_case {
    wsync_dtype dtype;
    wsync_reduction reduction;
    int64_t count;
    uint64_t seed;
    oracle_values values; /* where NCCL does the work, always ORACLE_WHOLE */
    bool in_place;
    unsigned skew; /* bytes past an aligned address */
    char *input;   /* NULL for the arena, like `output` */
    char *output;
} reduce_case;

/* The three steps of exercise_reduce, for calls that are queued or replayed in between. */
void exercise_load(member *self, const reduce_case *test);
WSYNC_MUST_USE wsync_status exercise_call(member *self, const reduce_case *test);
void exercise_verify(member *self, const reduce_case *test);
void exercise_reduce(member *self, reduce_case test);

typedef struct gather_case {
    wsync_dtype dtype;
    int ndim;
    int64_t shape[4];
    int dim;
    uint64_t seed;
    bool in_place;
    unsigned skew;
} gather_case;

void exercise_gather(member *self, gather_case test);

void exercise_broadcast(member *self, int64_t size, int source, unsigned skew, uint64_t seed);

/* A call of any kind and of up to `largest` elements, chosen by the seed. */
void exercise_any(member *self, uint64_t seed, int64_t largest);

#endif

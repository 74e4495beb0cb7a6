/* The least that an allreduce between ranks of one GPU could do. */
#ifndef BENCH_COMMANDS_BENCH_COLLECTIVES_FLOOR_H
#define BENCH_COMMANDS_BENCH_COLLECTIVES_FLOOR_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Queues a kernel that adds up `ranks` inputs of `size` bytes, a multiple of 16, and writes the sum
 * to as many outputs, which follow them in `memory`. Gives a cudaError_t. */
int collectives_floor_launch(void *memory, uint64_t size, int ranks, void *stream);

#ifdef __cplusplus
}
#endif
#endif

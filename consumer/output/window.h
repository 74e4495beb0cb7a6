/* The output that passes the payload to a callback through a few MiB of host memory, for a sink
 * that must not hold a whole tensor, such as a file. */
#ifndef CONSUMER_OUTPUT_WINDOW_H
#define CONSUMER_OUTPUT_WINDOW_H

#include "consumer/output/output.h"
#include "consumer/output/target.h"

/* Small enough to stay in the cache between the copy and the sink. */
#define WINDOW_BYTES (UINT64_C(4) << 20)

/* As byte_sink in consumer/byte_reading.h. */
typedef struct window_sink {
    wsync_status (*write)(void *context, size_t tensor, uint64_t offset, const void *bytes,
                          size_t size, wsync_error *error);
    void *context;
} window_sink;

/* Starts zeroed. */
typedef struct window {
    output base;
    const target *target;
    window_sink sink;
    memory_block memory;
    uint64_t passed; /* of the payload, to the sink; the memory holds what has been read since */
    size_t cursor;
} window;

/* False if the input would come in pieces, which do not arrive in the order of a tensor's bytes. */
bool window_fits(const input *from, const target *selecting);

WSYNC_MUST_USE wsync_status window_start(window *self, const read_state *state,
                                         const target *selecting, window_sink sink,
                                         wsync_error *error);

/* It can be used again. */
void window_free_memory(window *self);

#endif

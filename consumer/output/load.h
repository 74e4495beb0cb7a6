/* Between the ways of filling a load's batches. */
#ifndef CONSUMER_OUTPUT_LOAD_H
#define CONSUMER_OUTPUT_LOAD_H

#include "consumer/consumer.h"

/* Has the caller give memory to the first `count` of the load's views. */
WSYNC_MUST_USE wsync_status loading_allocate(wsync_update *update, size_t count,
                                             wsync_error *error);

/* The most that a batch of pieces, or from the spare, holds, unless one tensor is larger. */
uint64_t loading_batch_bytes(const wsync_update *update);

/* Both queue the copies of the next batch. It is empty only at the end. */
WSYNC_MUST_USE wsync_status loading_stream_batch(wsync_update *update, wsync_error *error);
WSYNC_MUST_USE wsync_status loading_assemble_batch(wsync_update *update, wsync_error *error);
/* In a load from the stream: whether a copy or a digest has passed over the tensor's bytes. */
bool loading_was_read(const wsync_update *update, uint32_t tensor);

void loading_destroy(loading *self);

#endif

/* Applies a chunk that came as a delta to the destinations, in place. It then rereads what the
 * chunk covers, so the digests are those of the whole new version, as if that had come. */
#ifndef CONSUMER_OUTPUT_DELTA_WRITER_H
#define CONSUMER_OUTPUT_DELTA_WRITER_H

#include "common/delta/delta.h"
#include "common/delta/delta_buffer.h"
#include "consumer/output/binding.h"
#include "consumer/output/output.h"

typedef struct delta_targets {
    delta_target *targets;
    size_t count;
    size_t capacity;
} delta_targets;

/* Only working memory. Starts zeroed. */
typedef struct delta_writer {
    size_t *cursors; /* for each source, among its pieces */
    size_t cursor_capacity;
    delta_layout layout;
    delta_codec codec;
    delta_buffer changes;
    delta_targets on_host;
    delta_targets on_gpu;
} delta_writer;

/* For each update, once its sources are known. */
WSYNC_MUST_USE wsync_status delta_writer_start(delta_writer *self, size_t source_count,
                                               wsync_error *error);
/* For the source's current chunk. The digest of destination i is the runner's number i. */
WSYNC_MUST_USE wsync_status delta_writer_apply(delta_writer *self, const read_state *state,
                                               const binding *bound, size_t source,
                                               wsync_error *error);

/* It can be used again. */
void delta_writer_free_memory(delta_writer *self);

#endif

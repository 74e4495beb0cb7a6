/* Writes each update to a safetensors file, in the producer's order and without holding a tensor in
 * memory. The file changes only after a commit, and then in one step. One thread at a time. */
#ifndef CHECKPOINT_FILE_SINK_H
#define CHECKPOINT_FILE_SINK_H

#include <weightsync/weightsync.h>

typedef struct file_sink file_sink;

/* What the file holds after an update. */
typedef struct file_summary {
    size_t tensors;
    uint64_t bytes; /* of the tensors */
} file_summary;

/* Fails at once if `path` cannot be written. */
WSYNC_MUST_USE wsync_status file_sink_open(const char *path, file_sink **result,
                                           wsync_error *error);
/* Takes NULL. */
void file_sink_close(file_sink *self);

/* Reads and commits `update`, or aborts it. A partial one is merged with the file that this sink
 * wrote last. WSYNC_ERR_RESOURCE means that the file cannot be written. */
WSYNC_MUST_USE wsync_status file_sink_write(file_sink *self, wsync_update *update,
                                            file_summary *summary, wsync_error *error);

#endif

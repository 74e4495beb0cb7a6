/* A model on disk, open for publishing: a safetensors file, an index of shards, or a folder with
 * either. Only the headers are in memory. Files are read, never mapped, so one that shrinks gives
 * an error and not SIGBUS. */
#ifndef CHECKPOINT_CHECKPOINT_H
#define CHECKPOINT_CHECKPOINT_H

#include "checkpoint/checkpoint_file.h"
#include "checkpoint/safetensors.h"
#include "producer/tensor_file.h"

typedef struct checkpoint_shard {
    checkpoint_file file;
    safetensors_header header;
} checkpoint_shard;

typedef struct checkpoint_place checkpoint_place;

/* Nothing in it changes while it is open. */
typedef struct checkpoint {
    char *path;            /* as it was given */
    char *folder;          /* the one that its index, or its only file, is in */
    checkpoint_file index; /* not open unless there is one */
    checkpoint_shard *shards;
    size_t shard_count; /* at least 1; they are in the order of their names */
    wsync_view *views;  /* with no data, shard after shard */
    checkpoint_place *places;
    size_t count;
    bool may_have_writers; /* the system cannot say that nobody has a shard open for writing */
} checkpoint;

/* Checks every header, the index against them, and that no shard is known to be open for
 * writing. */
WSYNC_MUST_USE wsync_status checkpoint_open(const char *path, checkpoint **result,
                                            wsync_error *error);
/* Takes NULL. */
void checkpoint_close(checkpoint *self);

/* Reads the views' bytes, and confirms that no file has changed or been replaced since the open. */
tensor_file checkpoint_reader(checkpoint *self);

#endif

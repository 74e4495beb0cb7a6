/* Which files of a Hugging Face model folder hold its weights. */
#ifndef CHECKPOINT_CHECKPOINT_FOLDER_H
#define CHECKPOINT_CHECKPOINT_FOLDER_H

#include <jansson.h>

#include "checkpoint/checkpoint_file.h"

/* Shell patterns for the names of weights, of an index of shards, and of weights that are
 * refused. */
#define CHECKPOINT_WEIGHTS_PATTERN "*.safetensors"
#define CHECKPOINT_INDEX_PATTERN "*.safetensors.index.json"
#define CHECKPOINT_PICKLE_PATTERN "pytorch_model*.bin"

/* Sets *path, which the caller frees, to the folder's one safetensors file or to its index. */
WSYNC_MUST_USE wsync_status checkpoint_folder_find(const char *folder, char **path,
                                                   wsync_error *error);

/* Sets *weight_map, which the caller releases, to an object from each tensor's name to its shard's:
 * a relative path that stays inside the index's folder. */
WSYNC_MUST_USE wsync_status checkpoint_folder_read_index(const checkpoint_file *index,
                                                         json_t **weight_map, wsync_error *error);

#endif

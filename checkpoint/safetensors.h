/* The header of a safetensors file: an 8-byte length and that much JSON, before the data. */
#ifndef CHECKPOINT_SAFETENSORS_H
#define CHECKPOINT_SAFETENSORS_H

#include "common/base/error.h"
#include "common/base/memory.h"

/* The format's own limit on the JSON. */
#define SAFETENSORS_MAX_HEADER_BYTES 100000000

typedef struct stored_tensor {
    char *name;
    wsync_dtype dtype;
    int32_t ndim;
    int64_t *shape;
    uint64_t offset; /* from the start of the data */
    uint64_t size;
} stored_tensor;

/* Starts zeroed, and owns its tensors, which are in the order of their data and leave no gap. */
typedef struct safetensors_header {
    stored_tensor *tensors;
    size_t count;
    size_t capacity;
    uint64_t data_start; /* in the file that it was read from */
    uint64_t data_size;
} safetensors_header;

/* Reads and checks the header of a file of `file_size` bytes. The caller adds the path to the
 * message, and destroys the header after a failure too. */
WSYNC_MUST_USE wsync_status safetensors_read(int descriptor, uint64_t file_size,
                                             safetensors_header *header, wsync_error *error);

/* Adds a tensor with the name, dtype and shape of `view`, after the data of the others. */
WSYNC_MUST_USE wsync_status safetensors_append(safetensors_header *header, const wsync_view *view,
                                               wsync_error *error);

/* Sets `bytes` to all that comes before the data, padded to `least_size` and to a multiple of 8.
 * The metadata has the format that transformers asks for, and `version`. */
WSYNC_MUST_USE wsync_status safetensors_encode(const safetensors_header *header, int64_t version,
                                               size_t least_size, blob *bytes, wsync_error *error);

/* A view with no data, which borrows the tensor's name and shape. */
wsync_view safetensors_view(const stored_tensor *tensor);

void safetensors_destroy(safetensors_header *header);

#endif

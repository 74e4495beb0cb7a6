/* Reads PyTorch's own record of a tensor, through the functions of its stable C interface.
 *
 * That is several times as fast as DLPack or a method, and is done for every tensor of every
 * update. Those functions print if they fail, so they get only tensors that have been read in one
 * of the slower ways. If they are missing, everything here gives zero or false. */
#ifndef PYTHON_EXTENSION_TENSORS_TORCH_METADATA_H
#define PYTHON_EXTENSION_TENSORS_TORCH_METADATA_H

#include "python/extension/module.h"

typedef struct torch_metadata {
    const char *record;
    int32_t dtype; /* PyTorch's number */
    /* These two are only prefetched, never read. */
    const char *storage;
    const char *change_count;
} torch_metadata;

/* `record` is the example tensor's `_cdata`. */
void torch_metadata_open(PyObject *example, const void *record);

torch_metadata torch_metadata_of(PyObject *tensor);

/* Whether the tensor has the record that it had, and that still has the view's address and layout.
 * The view is the one that was read with `known`. */
bool torch_metadata_matches(const torch_metadata *known, PyObject *tensor, const wsync_view *view);

/* Where the tensor starts in its storage, in elements, and the bytes of that storage. */
bool torch_metadata_storage(PyObject *tensor, int64_t *start, int64_t *size);

#endif

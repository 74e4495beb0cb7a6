/* Reads the address and layout of a PyTorch tensor, a NumPy array or a DLPack capsule.
 *
 * Except for tensor_is_ordinary, it does not judge whether there is real memory behind them: the
 * package does that first. */
#ifndef PYTHON_EXTENSION_TENSORS_TENSOR_H
#define PYTHON_EXTENSION_TENSORS_TENSOR_H

#include "python/extension/module.h"

typedef enum tensor_kind {
    TENSOR_UNKNOWN,
    TENSOR_TORCH,
    TENSOR_NUMPY,
    TENSOR_CAPSULE
} tensor_kind;

typedef struct tensor_layout {
    void *data;
    wsync_dtype dtype;
    wsync_device device;
    int32_t ndim;
    bool read_only;
    int64_t shape[WSYNC_MAX_DIMS];
    int64_t strides[WSYNC_MAX_DIMS]; /* in elements */
} tensor_layout;

bool tensor_install(PyObject *module);

tensor_kind tensor_kind_of(PyObject *object);

/* `name` is a str, for errors. */
bool tensor_read(PyObject *name, PyObject *object, tensor_kind kind, tensor_layout *layout);

/* Also fills `view`, which borrows from `name` and `layout`. */
bool tensor_view(PyObject *name, PyObject *object, bool writable, tensor_layout *layout,
                 wsync_view *view);

/* False if the tensor is, or on an error may be, a lazily conjugated or negated view of its
 * memory. Leaves no exception. */
bool tensor_holds_its_values(PyObject *object, tensor_kind kind, wsync_dtype dtype);

/* True, with its view and the stream to read it after, only for a plain PyTorch tensor that the
 * package would take as it is: in pageable memory, or on `gpu`. Nearly every tensor of an iterator
 * is, and the package's own checks take longer than sending a small one. Leaves no exception. */
bool tensor_is_ordinary(PyObject *name, PyObject *object, wsync_device gpu, tensor_layout *layout,
                        wsync_view *view, wsync_stream *stream);

/* An object that keeps the tensor's memory alive, even if the tensor is later given other
 * memory. */
PyObject *tensor_owner(PyObject *object);
/* An object that dies no later than the memory is freed: its tensor_owner, or for a NumPy view the
 * array that it is a view of. */
PyObject *tensor_origin(PyObject *object);

/* Whether a storage of PyTorch's has memory at that address. Leaves no exception. */
bool tensor_storage_has(PyObject *storage, const void *address);

/* PyTorch counts a tensor's changes in place, unless it was made in inference mode. Neither leaves
 * an exception. */
bool tensor_counts_changes(PyObject *object);
int64_t tensor_change_count(PyObject *object);
/* Raises the error for one that was changed while it was read. Always gives NULL. */
PyObject *tensor_refuse_change(const char *name);

/* A view as Python sees it: (name, dtype, device, shape, strides or None, address). */
PyObject *tensor_describe(const wsync_view *view);
/* Reads a tuple of at most WSYNC_MAX_DIMS ints. */
bool tensor_read_sizes(PyObject *tuple, int64_t *sizes, int32_t *count);

#endif

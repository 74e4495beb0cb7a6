/* Reads the address and layout of a PyTorch tensor, a NumPy array or a DLPack capsule.
 *
 * It does not judge whether there is real memory behind them: the package does that first. */
#ifndef PYTHON_EXTENSION_TENSOR_H
#define PYTHON_EXTENSION_TENSOR_H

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

tensor_kind tensor_kind_of(PyObject *object);

/* `name` is a str, for errors. */
bool tensor_read(PyObject *name, PyObject *object, tensor_kind kind, tensor_layout *layout);

/* Also fills `view`, which borrows from `name` and `layout`. */
bool tensor_view(PyObject *name, PyObject *object, bool writable, tensor_layout *layout,
                 wsync_view *view);

/* False if the tensor is, or on an error may be, a lazily conjugated or negated view of its
 * memory. `layout` is the tensor's own. Leaves no exception. */
bool tensor_holds_its_values(PyObject *object, tensor_kind kind, const tensor_layout *layout);

/* A view as Python sees it: (name, dtype, device, shape, strides or None, address). */
PyObject *tensor_describe(const wsync_view *view);
/* Reads a tuple of at most WSYNC_MAX_DIMS ints. */
bool tensor_read_sizes(PyObject *tuple, int64_t *sizes, int32_t *count);

#endif

/* The views of a list of named tensors, which can tell quickly whether they still describe it.
 *
 * A view may be a shard. Whether it is still the same shard is for the package to check.
 * Its views never change, and it keeps the names alive but not the tensors. */
#ifndef PYTHON_EXTENSION_TENSORS_TABLE_H
#define PYTHON_EXTENSION_TENSORS_TABLE_H

#include "python/extension/tensors/tensor.h"
#include "python/extension/tensors/torch_metadata.h"

/* What a view does not say about the object that it was read from. */
typedef struct table_origin {
    PyObject *name;
    PyTypeObject *type;
    tensor_kind kind;
    bool is_shard;
    bool counts_changes;
    PyObject *memory;   /* a weak reference to its tensor_origin; NULL until it is first held */
    const void *nearby; /* its last address, only for prefetching */
    torch_metadata metadata; /* zeroed for any other tensor */
} table_origin;

typedef struct table {
    PyObject ob_base;
    size_t count;
    bool writable;
    uint64_t renewals; /* how often a view's memory has turned out to be new, at the old address */
    wsync_view *views;
    table_origin *origins;
    int64_t *sizes; /* each view's shape and strides, and then a shard's whole shape and offset */
} table;

bool table_install(PyObject *module);
PyTypeObject *table_type(void);

#endif

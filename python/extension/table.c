#include "python/extension/table.h"

enum {
    LOOKAHEAD = 8
};

static PyTypeObject *the_type;

PyTypeObject *table_type(void) {
    return the_type;
}

static void table_dealloc(PyObject *object) {
    table *self = (table *)object;
    for (size_t i = 0; i < self->count; i++) {
        Py_DECREF(self->origins[i].name);
        Py_DECREF((PyObject *)self->origins[i].type);
    }
    free(self->views);
    free(self->origins);
    free(self->sizes);
    module_free_object(object);
}

static bool append_sizes(table *self, const tensor_layout *layout, size_t *used, size_t *capacity) {
    size_t ndim = (size_t)layout->ndim;
    if (!self->sizes || *used + 2 * ndim > *capacity) {
        *capacity = 2 * (*capacity + WSYNC_MAX_DIMS);
        int64_t *grown = realloc(self->sizes, *capacity * sizeof *grown);
        if (!grown) {
            PyErr_NoMemory();
            return false;
        }
        self->sizes = grown;
    }
    memcpy(self->sizes + *used, layout->shape, ndim * sizeof *self->sizes);
    memcpy(self->sizes + *used + ndim, layout->strides, ndim * sizeof *self->sizes);
    *used += 2 * ndim;
    return true;
}

static bool fill(table *self, PyObject *names, PyObject *tensors) {
    Py_ssize_t count = PyList_Size(names);
    self->views = calloc((size_t)count + 1, sizeof *self->views);
    self->origins = calloc((size_t)count + 1, sizeof *self->origins);
    if (!self->views || !self->origins) {
        PyErr_NoMemory();
        return false;
    }
    size_t used = 0;
    size_t capacity = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *name = PyList_GetItem(names, i);
        PyObject *tensor = PyList_GetItem(tensors, i);
        tensor_layout layout;
        if (!name || !tensor ||
            !tensor_view(name, tensor, self->writable, &layout, &self->views[i]) ||
            !append_sizes(self, &layout, &used, &capacity)) {
            return false;
        }
        Py_INCREF((PyObject *)Py_TYPE(tensor));
        self->origins[self->count++] =
            (table_origin){Py_NewRef(name), Py_TYPE(tensor), tensor_kind_of(tensor)};
    }
    const int64_t *sizes = self->sizes;
    for (wsync_view *view = self->views; view < self->views + self->count; view++) {
        view->shape = sizes;
        view->strides = sizes + view->ndim;
        sizes = view->strides + view->ndim;
    }
    return true;
}

static PyObject *table_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *names = NULL;
    PyObject *tensors = NULL;
    int writable = 0;
    if (!PyArg_ParseTuple(arguments, "O!O!p", &PyList_Type, &names, &PyList_Type, &tensors,
                          &writable)) {
        return NULL;
    }
    table *self = (table *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->writable = writable;
        if (!fill(self, names, tensors)) {
            Py_CLEAR(self);
        }
    }
    return (PyObject *)self;
}

static bool same_layout(const wsync_view *view, const tensor_layout *layout) {
    if (view->data != layout->data || view->dtype != layout->dtype ||
        view->device != layout->device || view->ndim != layout->ndim) {
        return false;
    }
    for (int32_t i = 0; i < view->ndim; i++) {
        if (view->shape[i] != layout->shape[i] || view->strides[i] != layout->strides[i]) {
            return false;
        }
    }
    return true;
}

static bool row_matches(const table *self, size_t row, PyObject *name, PyObject *tensor) {
    const table_origin *origin = &self->origins[row];
    tensor_layout layout;
    return name && tensor && Py_TYPE(tensor) == origin->type && origin->kind != TENSOR_CAPSULE &&
           (name == origin->name ||
            (PyUnicode_Check(name) && PyUnicode_Compare(name, origin->name) == 0)) &&
           tensor_read(name, tensor, origin->kind, &layout) &&
           same_layout(&self->views[row], &layout) && !(self->writable && layout.read_only) &&
           tensor_holds_its_values(tensor, origin->kind, &layout);
}

/* After a training step none of this is in the cache, and the misses cost more than the work. A
 * PyTorch tensor's first field points to its layout; were that to change, the hint is only lost. */
static void prefetch_layout(PyObject *tensor, const table_origin *origin) {
    if (tensor && Py_TYPE(tensor) == origin->type && origin->kind == TENSOR_TORCH) {
        const char *layout = *(const char *const *)(tensor + 1);
        __builtin_prefetch(layout);
        __builtin_prefetch(layout + 64);
        __builtin_prefetch(layout + 128);
        __builtin_prefetch(layout + 176);
    }
}

static PyObject *table_matches(PyObject *object, PyObject *arguments) {
    const table *self = (table *)object;
    PyObject *names = NULL;
    PyObject *tensors = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &names, &PyList_Type, &tensors)) {
        return NULL;
    }
    Py_ssize_t count = (Py_ssize_t)self->count;
    bool same = PyList_Size(names) == count && PyList_Size(tensors) == count;
    for (Py_ssize_t i = 0; same && i < count; i++) {
        if (i + LOOKAHEAD < count) {
            prefetch_layout(PyList_GetItem(tensors, i + LOOKAHEAD), &self->origins[i + LOOKAHEAD]);
        }
        same = row_matches(self, (size_t)i, PyList_GetItem(names, i), PyList_GetItem(tensors, i));
    }
    /* A tensor that can no longer be read has changed, and the package will say how. */
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) {
        return NULL;
    }
    PyErr_Clear();
    return PyBool_FromLong(same);
}

bool table_install(PyObject *module) {
    static PyMethodDef methods[] = {
        {"matches", table_matches, METH_VARARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, table_new}, {Py_tp_dealloc, table_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"weightsync._native.Table", sizeof(table), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    the_type = module_add_type(module, &spec, NULL);
    return the_type != NULL;
}

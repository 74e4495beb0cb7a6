#include "python/extension/tensors/table.h"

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
        Py_XDECREF(self->origins[i].memory);
    }
    free(self->views);
    free(self->origins);
    free(self->sizes);
    module_free_object(object);
}

/* What `sizes` holds while a table is filled. */
typedef struct size_list {
    size_t used;
    size_t capacity;
} size_list;

static bool append_sizes(table *self, size_list *list, const int64_t *first, const int64_t *second,
                         int32_t ndim) {
    size_t count = (size_t)ndim;
    if (!self->sizes || list->used + 2 * count > list->capacity) {
        list->capacity = 2 * (list->capacity + WSYNC_MAX_DIMS);
        int64_t *grown = realloc(self->sizes, list->capacity * sizeof *grown);
        if (!grown) {
            PyErr_NoMemory();
            return false;
        }
        self->sizes = grown;
    }
    memcpy(self->sizes + list->used, first, count * sizeof *self->sizes);
    memcpy(self->sizes + list->used + count, second, count * sizeof *self->sizes);
    list->used += 2 * count;
    return true;
}

/* `region` is a tuple of the whole shape and the offset. */
static bool append_region(table *self, size_list *list, PyObject *name, PyObject *region,
                          const tensor_layout *layout) {
    PyObject *shape_tuple = NULL;
    PyObject *offset_tuple = NULL;
    int64_t whole[WSYNC_MAX_DIMS] = {0};
    int64_t offset[WSYNC_MAX_DIMS] = {0};
    int32_t ndim = 0;
    if (!PyArg_ParseTuple(region, "O!O!", &PyTuple_Type, &shape_tuple, &PyTuple_Type,
                          &offset_tuple)) {
        return false;
    }
    if (PyTuple_Size(shape_tuple) != layout->ndim) {
        module_raise(WSYNC_ERR_INVALID,
                     "a shard of tensor %R has %d dimensions, but its global_shape is %R", name,
                     (int)layout->ndim, shape_tuple);
        return false;
    }
    if (!tensor_read_sizes(offset_tuple, offset, &ndim) ||
        !tensor_read_sizes(shape_tuple, whole, &ndim)) {
        return false;
    }
    /* As in the layout, the library counts both halves of a byte. It refuses a size that wraps. */
    if (layout->dtype == WSYNC_FLOAT4_E2M1FN && ndim > 0) {
        whole[ndim - 1] = (int64_t)(2 * (uint64_t)whole[ndim - 1]);
        offset[ndim - 1] = (int64_t)(2 * (uint64_t)offset[ndim - 1]);
    }
    return append_sizes(self, list, whole, offset, ndim);
}

static void point_at_sizes(table *self) {
    const int64_t *sizes = self->sizes;
    for (size_t i = 0; i < self->count; i++) {
        wsync_view *view = &self->views[i];
        view->shape = sizes;
        view->strides = view->shape + view->ndim;
        sizes = view->strides + view->ndim;
        if (self->origins[i].is_shard) {
            view->global_shape = sizes;
            view->offset = view->global_shape + view->ndim;
            sizes = view->offset + view->ndim;
        }
    }
}

static bool allocate_rows(table *self, Py_ssize_t count) {
    self->views = calloc((size_t)count + 1, sizeof *self->views);
    self->origins = calloc((size_t)count + 1, sizeof *self->origins);
    if (!self->views || !self->origins) {
        PyErr_NoMemory();
        return false;
    }
    return true;
}

static bool fill(table *self, PyObject *names, PyObject *tensors, PyObject *regions) {
    Py_ssize_t count = PyList_Size(names);
    if (!allocate_rows(self, count)) {
        return false;
    }
    size_list list = {0};
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *name = PyList_GetItem(names, i);
        PyObject *tensor = PyList_GetItem(tensors, i);
        PyObject *region = PyList_GetItem(regions, i);
        bool is_shard = region != Py_None;
        tensor_layout layout;
        if (!name || !tensor || !region ||
            !tensor_view(name, tensor, self->writable, &layout, &self->views[i]) ||
            !append_sizes(self, &list, layout.shape, layout.strides, layout.ndim) ||
            (is_shard && !append_region(self, &list, name, region, &layout))) {
            return false;
        }
        tensor_kind kind = tensor_kind_of(tensor);
        /* The view of 4-bit floats has another shape than PyTorch's record. */
        bool is_as_recorded = kind == TENSOR_TORCH && layout.dtype != WSYNC_FLOAT4_E2M1FN;
        Py_INCREF((PyObject *)Py_TYPE(tensor));
        self->origins[self->count++] = (table_origin){
            .name = Py_NewRef(name),
            .type = Py_TYPE(tensor),
            .kind = kind,
            .is_shard = is_shard,
            .metadata = is_as_recorded ? torch_metadata_of(tensor) : (torch_metadata){0},
            .counts_changes = !self->writable && tensor_counts_changes(tensor)};
    }
    point_at_sizes(self);
    return true;
}

static PyObject *table_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *names = NULL;
    PyObject *tensors = NULL;
    PyObject *regions = NULL;
    int writable = 0;
    if (!PyArg_ParseTuple(arguments, "O!O!O!p", &PyList_Type, &names, &PyList_Type, &tensors,
                          &PyList_Type, &regions, &writable)) {
        return NULL;
    }
    table *self = (table *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->writable = writable;
        if (!fill(self, names, tensors, regions)) {
            Py_CLEAR(self);
        }
    }
    return (PyObject *)self;
}

/* `row` is a name, a dtype's number and a shape. */
static bool append_described(table *self, size_list *list, PyObject *row) {
    PyObject *name = NULL;
    int dtype = 0;
    PyObject *shape_tuple = NULL;
    int64_t shape[WSYNC_MAX_DIMS] = {0};
    wsync_view view = WSYNC_VIEW_INIT;
    if (!PyArg_ParseTuple(row, "OiO!", &name, &dtype, &PyTuple_Type, &shape_tuple)) {
        return false;
    }
    view.name = module_utf8(name, "a tensor's name");
    view.dtype = (wsync_dtype)dtype;
    if (!view.name || !tensor_read_sizes(shape_tuple, shape, &view.ndim) ||
        !append_sizes(self, list, shape, shape, view.ndim)) {
        return false;
    }
    Py_INCREF((PyObject *)Py_TYPE(row));
    self->views[self->count] = view;
    self->origins[self->count++] = (table_origin){.name = Py_NewRef(name), .type = Py_TYPE(row)};
    return true;
}

/* A table of row-major views with no data, from a list of rows. */
static PyObject *table_without_data(PyObject *Py_UNUSED(module), PyObject *rows) {
    Py_ssize_t count = PyList_Size(rows);
    table *self = count >= 0 ? (table *)PyType_GenericAlloc(the_type, 0) : NULL;
    bool ok = self && allocate_rows(self, count);
    size_list list = {0};
    for (Py_ssize_t i = 0; ok && i < count; i++) {
        ok = append_described(self, &list, PyList_GetItem(rows, i));
    }
    if (!ok) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    point_at_sizes(self);
    for (size_t i = 0; i < self->count; i++) {
        self->views[i].strides = NULL;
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

/* A tensor's `data` can be replaced by a lazy view with the same layout only if it is complex, or
 * like the imaginary part of one, whose strides are all even. */
static bool may_turn_lazy(const wsync_view *view) {
    int64_t all_strides = 0;
    for (int32_t i = 0; i < view->ndim; i++) {
        all_strides |= view->strides[i];
    }
    return view->dtype == WSYNC_COMPLEX64 || all_strides % 2 == 0;
}

static bool is_in_place(const table *self, size_t row, PyObject *tensor) {
    const table_origin *origin = &self->origins[row];
    const wsync_view *view = &self->views[row];
    tensor_layout layout;
    return (!may_turn_lazy(view) && torch_metadata_matches(&origin->metadata, tensor, view)) ||
           (tensor_read(origin->name, tensor, origin->kind, &layout) &&
            same_layout(view, &layout) && !(self->writable && layout.read_only) &&
            tensor_holds_its_values(tensor, origin->kind, view->dtype));
}

static bool row_matches(const table *self, size_t row, PyObject *name, PyObject *tensor) {
    const table_origin *origin = &self->origins[row];
    return name && tensor && Py_TYPE(tensor) == origin->type &&
           (name == origin->name ||
            (PyUnicode_Check(name) && PyUnicode_Compare(name, origin->name) == 0)) &&
           is_in_place(self, row, tensor);
}

/* After a training step a tensor's metadata is not in the CPU's cache, and the misses cost more
 * than checking it. */
static void prefetch_row(PyObject *tensor, const table_origin *origin, bool counts) {
    __builtin_prefetch(tensor);
    __builtin_prefetch(origin->metadata.record);
    __builtin_prefetch(origin->metadata.record + 64);
    __builtin_prefetch(origin->metadata.record + 128);
    __builtin_prefetch(origin->metadata.record + 176);
    __builtin_prefetch(origin->metadata.storage + 16);
    if (counts) {
        __builtin_prefetch(origin->metadata.change_count);
    }
}

/* Gives the object that keeps the row's memory alive. Asking a tensor for its storage takes longer
 * than the rest of the row's check, so that is done only if the remembered one is gone. */
static PyObject *hold_row(table *self, size_t row, PyObject *tensor) {
    table_origin *origin = &self->origins[row];
    if (origin->kind == TENSOR_CAPSULE || (origin->kind == TENSOR_NUMPY && !self->writable)) {
        return Py_NewRef(tensor);
    }
    PyObject *memory = origin->memory ? PyObject_CallNoArgs(origin->memory) : Py_NewRef(Py_None);
    if (memory != Py_None) {
        return memory;
    }
    Py_DECREF(memory);
    Py_CLEAR(origin->memory);
    self->renewals++;
    origin->nearby = memory = tensor_origin(tensor);
    origin->memory = memory ? PyWeakref_NewRef(memory, NULL) : NULL;
    if (!origin->memory) {
        Py_CLEAR(memory);
    }
    return memory;
}

/* Fills `owners`, if it is not NULL. No other thread runs between a row's check and its hold. */
static bool all_match(table *self, PyObject *names, PyObject *tensors, PyObject *owners) {
    Py_ssize_t count = (Py_ssize_t)self->count;
    bool same = PyList_Size(names) == count && PyList_Size(tensors) == count;
    for (Py_ssize_t i = 0; same && i < count; i++) {
        if (i + LOOKAHEAD < count) {
            const table_origin *ahead = &self->origins[i + LOOKAHEAD];
            prefetch_row(PyList_GetItem(tensors, i + LOOKAHEAD), ahead, false);
            if (owners) {
                __builtin_prefetch(ahead->memory);
                __builtin_prefetch(ahead->nearby);
            }
        }
        PyObject *tensor = PyList_GetItem(tensors, i);
        same = row_matches(self, (size_t)i, PyList_GetItem(names, i), tensor) &&
               (owners || self->origins[i].kind != TENSOR_CAPSULE);
        if (same && owners) {
            PyObject *owner = hold_row(self, (size_t)i, tensor);
            same = owner && PyList_SetItem(owners, i, owner) == 0;
        }
    }
    /* A tensor that can no longer be read has changed, and the package will say how. */
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
    }
    return same;
}

static PyObject *table_matches(PyObject *object, PyObject *arguments) {
    PyObject *names = NULL;
    PyObject *tensors = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &names, &PyList_Type, &tensors)) {
        return NULL;
    }
    bool same = all_match((table *)object, names, tensors, NULL);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(same);
}

/* If they match, gives a list that keeps their memory alive; otherwise None. */
static PyObject *table_hold(PyObject *object, PyObject *arguments) {
    table *self = (table *)object;
    PyObject *names = NULL;
    PyObject *tensors = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &names, &PyList_Type, &tensors)) {
        return NULL;
    }
    PyObject *owners = PyList_New((Py_ssize_t)self->count);
    if (owners && all_match(self, names, tensors, owners)) {
        return owners;
    }
    Py_XDECREF(owners);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Takes a dict and a list of names. If its keys are those very objects, in order, it gives the
 * values as a list, and otherwise None. That spares the cache miss of visiting each name. */
static PyObject *values_by_names(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *dict = NULL;
    PyObject *names = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyDict_Type, &dict, &PyList_Type, &names)) {
        return NULL;
    }
    Py_ssize_t count = PyList_Size(names);
    PyObject *name = NULL;
    PyObject *value = NULL;
    bool same = PyDict_Size(dict) == count;
    for (Py_ssize_t i = 0, at = 0; same && PyDict_Next(dict, &at, &name, &value); i++) {
        __builtin_prefetch(value);
        same = name == PyList_GetItem(names, i);
    }
    return same ? PyDict_Values(dict) : Py_NewRef(Py_None);
}

static PyObject *table_renewals(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    return PyLong_FromUnsignedLongLong(((table *)object)->renewals);
}

/* Whether the row's memory was freed although its storage is held, which resizing the storage does.
 * A tensor that is merely given another storage leaves the old one as it was. */
static bool was_freed(const table *self, size_t row, PyObject *tensor) {
    const table_origin *origin = &self->origins[row];
    tensor_layout layout;
    if (origin->kind != TENSOR_TORCH || !origin->memory || !self->views[row].data ||
        torch_metadata_matches(&origin->metadata, tensor, &self->views[row]) ||
        (tensor_read(origin->name, tensor, TENSOR_TORCH, &layout) &&
         layout.data == self->views[row].data)) {
        return false;
    }
    PyErr_Clear();
    PyObject *storage = PyObject_CallNoArgs(origin->memory);
    bool is_there = storage && tensor_storage_has(storage, self->views[row].data);
    Py_XDECREF(storage);
    return !is_there;
}

/* Takes the tensors of a table that is not writable, and what this gave for them before or None.
 * Gives their counts of changes as bytes, and raises if one has been changed or freed since. */
static PyObject *table_count_changes(PyObject *object, PyObject *arguments) {
    const table *self = (table *)object;
    PyObject *tensors = NULL;
    const char *before = NULL;
    Py_ssize_t size = 0;
    if (!PyArg_ParseTuple(arguments, "O!z#", &PyList_Type, &tensors, &before, &size)) {
        return NULL;
    }
    PyObject *counts = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(self->count * sizeof(int64_t)));
    for (size_t i = 0, at = 0; counts && i < self->count; i++, at += sizeof(int64_t)) {
        if (i + LOOKAHEAD < self->count) {
            prefetch_row(PyList_GetItem(tensors, (Py_ssize_t)(i + LOOKAHEAD)),
                         &self->origins[i + LOOKAHEAD], true);
        }
        PyObject *tensor = PyList_GetItem(tensors, (Py_ssize_t)i);
        int64_t count = tensor && self->origins[i].counts_changes ? tensor_change_count(tensor) : 0;
        memcpy(PyBytes_AsString(counts) + at, &count, sizeof count);
        if (tensor && at < (size_t)size &&
            (memcmp(before + at, &count, sizeof count) != 0 || was_freed(self, i, tensor))) {
            Py_DECREF(counts);
            return tensor_refuse_change(self->views[i].name);
        }
    }
    return counts;
}

bool table_install(PyObject *module) {
    static PyMethodDef methods[] = {
        {"matches", table_matches, METH_VARARGS, NULL},
        {"hold", table_hold, METH_VARARGS, NULL},
        {"renewals", table_renewals, METH_NOARGS, NULL},
        {"count_changes", table_count_changes, METH_VARARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, table_new}, {Py_tp_dealloc, table_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"weightsync._native.Table", sizeof(table), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    static PyMethodDef functions[] = {{"table_without_data", table_without_data, METH_O, NULL},
                                      {"values_by_names", values_by_names, METH_VARARGS, NULL},
                                      {0}};
    the_type = module_add_type(module, &spec, NULL);
    return the_type && PyModule_AddFunctions(module, functions) == 0;
}

#include "python/extension/tensors/tensor.h"

#include "python/extension/tensors/dlpack_dtype.h"
#include "python/extension/tensors/torch_metadata.h"

/* Set by the package once the process has imported the framework. */
typedef struct framework {
    PyTypeObject *type;
    PyObject *dtypes; /* a dict from its dtypes to the library's numbers */
} framework;

static framework torch;
static framework numpy;
static const DLPackExchangeAPI *torch_exchange; /* if this PyTorch has one */
static PyObject *torch_parameter;

static struct {
    PyObject *array_struct, *base, *data_ptr, *dtype, *get_device, *is_conj, *is_inference, *is_neg,
        *is_pinned, *nbytes, *shape, *stride, *untyped_storage, *version;
} attributes;

/* What NumPy's __array_struct__ points to. */
typedef struct array_interface {
    int two;
    int ndim;
    char kind;
    int item_size;
    int flags;
    intptr_t *shape;
    intptr_t *strides; /* in bytes */
    void *data;
} array_interface;

enum {
    ARRAY_WRITEABLE = 0x400
};

tensor_kind tensor_kind_of(PyObject *object) {
    if (torch.type && PyObject_TypeCheck(object, torch.type)) {
        return TENSOR_TORCH;
    }
    if (numpy.type && PyObject_TypeCheck(object, numpy.type)) {
        return TENSOR_NUMPY;
    }
    return PyCapsule_CheckExact(object) ? TENSOR_CAPSULE : TENSOR_UNKNOWN;
}

static bool refuse(PyObject *name, const char *problem) {
    module_raise(WSYNC_ERR_INVALID, "tensor %R %s", name, problem);
    return false;
}

static bool check_ndim(PyObject *name, Py_ssize_t ndim) {
    if (ndim < 0 || ndim > WSYNC_MAX_DIMS) {
        module_raise(WSYNC_ERR_INVALID, "tensor %R has %zd dimensions, and the limit is %d", name,
                     ndim, WSYNC_MAX_DIMS);
        return false;
    }
    return true;
}

static bool read_dlpack(PyObject *name, const DLTensor *tensor, tensor_layout *layout) {
    if (!check_ndim(name, tensor->ndim)) {
        return false;
    }
    if (tensor->device.device_type == kDLCUDA) {
        layout->device = WSYNC_CUDA(tensor->device.device_id);
    } else if (tensor->device.device_type == kDLCPU || tensor->device.device_type == kDLCUDAHost) {
        layout->device = WSYNC_CPU;
    } else {
        return refuse(name, "is neither in host memory nor in plain CUDA memory");
    }
    layout->data = tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL;
    layout->dtype = dlpack_dtype_to_library(tensor->dtype);
    layout->ndim = tensor->ndim;
    uint64_t row_major = 1;
    for (int32_t i = tensor->ndim - 1; i >= 0; i--) {
        layout->shape[i] = tensor->shape[i];
        layout->strides[i] = tensor->strides ? tensor->strides[i] : (int64_t)row_major;
        row_major *= (uint64_t)tensor->shape[i];
    }
    return true;
}

static bool read_capsule(PyObject *name, PyObject *capsule, tensor_layout *layout) {
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        const DLManagedTensor *managed = PyCapsule_GetPointer(capsule, "dltensor");
        return read_dlpack(name, &managed->dl_tensor, layout);
    }
    const DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (!managed || managed->version.major != DLPACK_MAJOR_VERSION) {
        PyErr_Clear();
        return refuse(name, "was not exported in DLPack 1");
    }
    /* Writing to a copy would change nothing that the caller can see. */
    layout->read_only =
        managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED);
    return read_dlpack(name, &managed->dl_tensor, layout);
}

static bool read_dtype(PyObject *object, const framework *owner, tensor_layout *layout) {
    PyObject *dtype = PyObject_GetAttr(object, attributes.dtype);
    PyObject *number = dtype ? PyDict_GetItemWithError(owner->dtypes, dtype) : NULL;
    layout->dtype = number ? (wsync_dtype)PyLong_AsLong(number) : 0;
    Py_XDECREF(dtype);
    return !PyErr_Occurred();
}

static bool read_array(PyObject *name, const array_interface *array, tensor_layout *layout) {
    if (!check_ndim(name, array->ndim)) {
        return false;
    }
    layout->data = array->data;
    layout->device = WSYNC_CPU;
    layout->ndim = array->ndim;
    layout->read_only = !(array->flags & ARRAY_WRITEABLE);
    for (int i = 0; layout->dtype && i < array->ndim; i++) {
        if (array->shape[i] > 1 && array->strides[i] % array->item_size != 0) {
            return refuse(name, "has a stride that is not a whole number of elements");
        }
        layout->shape[i] = array->shape[i];
        layout->strides[i] = array->strides[i] / array->item_size;
    }
    return true;
}

static bool read_numpy(PyObject *name, PyObject *object, tensor_layout *layout) {
    PyObject *capsule = PyObject_GetAttr(object, attributes.array_struct);
    const array_interface *array = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    bool ok = array && read_dtype(object, &numpy, layout) && read_array(name, array, layout);
    Py_XDECREF(capsule);
    return ok;
}

bool tensor_read_sizes(PyObject *tuple, int64_t *sizes, int32_t *count) {
    Py_ssize_t size = PyTuple_Size(tuple);
    if (size > WSYNC_MAX_DIMS) {
        module_raise(WSYNC_ERR_INVALID, "a tensor has at most %d dimensions", WSYNC_MAX_DIMS);
        return false;
    }
    for (Py_ssize_t i = 0; i < size; i++) {
        sizes[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i));
    }
    *count = (int32_t)size;
    return !PyErr_Occurred();
}

static PyObject *call(PyObject *object, PyObject *method) {
    return PyObject_CallMethodObjArgs(object, method, NULL);
}

/* For a PyTorch without the exchange table: several times slower, and otherwise the same. */
static bool read_torch_by_methods(PyObject *name, PyObject *object, tensor_layout *layout) {
    PyObject *address = call(object, attributes.data_ptr);
    PyObject *index = address ? call(object, attributes.get_device) : NULL;
    PyObject *shape = index ? PyObject_GetAttr(object, attributes.shape) : NULL;
    PyObject *strides = shape ? call(object, attributes.stride) : NULL;
    bool ok = strides && check_ndim(name, PyTuple_Size(shape)) &&
              tensor_read_sizes(shape, layout->shape, &layout->ndim) &&
              tensor_read_sizes(strides, layout->strides, &layout->ndim);
    if (ok) {
        layout->data = PyLong_AsVoidPtr(address);
        layout->device = WSYNC_CUDA((int)PyLong_AsLong(index)); /* the host's index is -1 */
        ok = !PyErr_Occurred() && read_dtype(object, &torch, layout);
    }
    Py_XDECREF(address);
    Py_XDECREF(index);
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return ok;
}

static bool read_torch(PyObject *name, PyObject *object, tensor_layout *layout) {
    if (!torch_exchange) {
        return read_torch_by_methods(name, object, layout);
    }
    DLTensor tensor;
    if (torch_exchange->dltensor_from_py_object_no_sync(object, &tensor) == 0) {
        return read_dlpack(name, &tensor, layout);
    }
    /* This fails for a dtype that DLPack lacks, for example. The slow way finds the reason, and its
     * error names the tensor. */
    PyErr_Clear();
    return read_torch_by_methods(name, object, layout);
}

/* Frameworks count a byte of two 4-bit floats as one element, and the library counts two. */
static bool unpack_pairs(PyObject *name, tensor_layout *layout) {
    int32_t last = layout->ndim - 1;
    if (last < 0 || (layout->shape[last] > 1 && layout->strides[last] != 1)) {
        return refuse(name, "has 4-bit elements, so it must be contiguous and not a scalar");
    }
    for (int32_t i = 0; i < last; i++) {
        layout->strides[i] *= 2;
    }
    layout->shape[last] *= 2;
    layout->strides[last] = 1;
    return true;
}

bool tensor_read(PyObject *name, PyObject *object, tensor_kind kind, tensor_layout *layout) {
    layout->read_only = false;
    bool ok = kind == TENSOR_TORCH     ? read_torch(name, object, layout)
              : kind == TENSOR_NUMPY   ? read_numpy(name, object, layout)
              : kind == TENSOR_CAPSULE ? read_capsule(name, object, layout)
                                       : refuse(name, "is not a tensor");
    if (ok && !layout->dtype) {
        return refuse(name, "has a dtype that is not supported");
    }
    return ok && (layout->dtype != WSYNC_FLOAT4_E2M1FN || unpack_pairs(name, layout));
}

static bool make_view(PyObject *name, const tensor_layout *layout, wsync_view *view) {
    *view = (wsync_view){.struct_size = sizeof *view,
                         .name = module_utf8(name, "a tensor's name"),
                         .data = layout->data,
                         .dtype = layout->dtype,
                         .device = layout->device,
                         .ndim = layout->ndim,
                         .shape = layout->shape,
                         .strides = layout->strides};
    return view->name != NULL;
}

bool tensor_view(PyObject *name, PyObject *object, bool writable, tensor_layout *layout,
                 wsync_view *view) {
    if (!tensor_read(name, object, tensor_kind_of(object), layout)) {
        return false;
    }
    if (writable && layout->read_only) {
        return refuse(name, "is read-only, so it cannot be written in place");
    }
    return make_view(name, layout, view);
}

static bool answers_no(PyObject *object, PyObject *method) {
    PyObject *answer = call(object, method);
    Py_XDECREF(answer);
    PyErr_Clear();
    return answer == Py_False;
}

bool tensor_holds_its_values(PyObject *object, tensor_kind kind, wsync_dtype dtype) {
    return kind != TENSOR_TORCH ||
           (answers_no(object, attributes.is_neg) &&
            (dtype != WSYNC_COMPLEX64 || answers_no(object, attributes.is_conj)));
}

/* -1 on an error. */
static int64_t call_for_number(PyObject *object, PyObject *method) {
    PyObject *result = object ? call(object, method) : NULL;
    int64_t number = result ? PyLong_AsLongLong(result) : -1;
    Py_XDECREF(result);
    return number;
}

/* Sharding and offloading shrink a storage under its tensors. */
static bool lies_in_its_storage(PyObject *object, const tensor_layout *layout) {
    int64_t last = 0;
    int64_t size = 0;
    if (!torch_metadata_storage(object, &last, &size)) {
        return false;
    }
    for (int32_t i = 0; i < layout->ndim; i++) {
        last += (layout->shape[i] - 1) * layout->strides[i];
    }
    int64_t width = wsync_dtype_bits(layout->dtype) / 8;
    return layout->data && width > 0 && last < size / width;
}

static bool find_stream(PyObject *object, wsync_device device, wsync_stream *stream) {
    *stream = NULL;
    if (device == WSYNC_CPU) {
        return call_for_number(object, attributes.is_pinned) == 0;
    }
    bool found =
        torch_exchange->current_work_stream(kDLCUDA, WSYNC_CUDA_ORDINAL(device), stream) == 0;
    *stream = *stream ? *stream : as_pointer(DEFAULT_STREAM);
    return found;
}

/* May leave an exception. */
static bool read_ordinary(PyObject *name, PyObject *object, tensor_layout *layout) {
    PyTypeObject *type = Py_TYPE(object);
    DLTensor exported;
    return torch_exchange && (type == torch.type || (PyObject *)type == torch_parameter) &&
           torch_exchange->dltensor_from_py_object_no_sync(object, &exported) == 0 &&
           read_dlpack(name, &exported, layout) && lies_in_its_storage(object, layout) &&
           tensor_holds_its_values(object, TENSOR_TORCH, layout->dtype);
}

bool tensor_is_ordinary(PyObject *name, PyObject *object, wsync_device gpu, tensor_layout *layout,
                        wsync_view *view, wsync_stream *stream) {
    bool is_ordinary = read_ordinary(name, object, layout) && make_view(name, layout, view) &&
                       (layout->device == WSYNC_CPU || layout->device == gpu) &&
                       find_stream(object, layout->device, stream);
    PyErr_Clear();
    return is_ordinary;
}

/* Gives the number of its GPU, or -1 for the host; or None if the package must look closer. */
static PyObject *ordinary_device(PyObject *Py_UNUSED(module), PyObject *object) {
    tensor_layout layout;
    bool is_ordinary = read_ordinary(Py_None, object, &layout);
    PyErr_Clear();
    return is_ordinary ? PyLong_FromLong(WSYNC_CUDA_ORDINAL(layout.device)) : Py_NewRef(Py_None);
}

PyObject *tensor_owner(PyObject *object) {
    return tensor_kind_of(object) == TENSOR_TORCH ? call(object, attributes.untyped_storage)
                                                  : Py_NewRef(object);
}

PyObject *tensor_origin(PyObject *object) {
    PyObject *origin = tensor_owner(object);
    while (origin && tensor_kind_of(origin) == TENSOR_NUMPY) {
        PyObject *base = PyObject_GetAttr(origin, attributes.base);
        if (base && tensor_kind_of(base) != TENSOR_NUMPY) {
            Py_DECREF(base);
            break;
        }
        Py_DECREF(origin);
        origin = base;
    }
    return origin;
}

bool tensor_storage_has(PyObject *storage, const void *address) {
    int64_t begin = call_for_number(storage, attributes.data_ptr);
    int64_t size = begin > 0 ? call_for_number(storage, attributes.nbytes) : 0;
    PyErr_Clear();
    return size > 0 && (uintptr_t)address - (uint64_t)begin < (uint64_t)size;
}

bool tensor_counts_changes(PyObject *object) {
    bool counts = tensor_kind_of(object) == TENSOR_TORCH &&
                  call_for_number(object, attributes.is_inference) == 0;
    PyErr_Clear();
    return counts;
}

int64_t tensor_change_count(PyObject *object) {
    PyObject *number = PyObject_GetAttr(object, attributes.version);
    int64_t count = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    if (count < 0) {
        PyErr_Clear();
    }
    return count;
}

PyObject *tensor_refuse_change(const char *name) {
    return module_raise(
        WSYNC_ERR_INVALID,
        "tensor '%s' was changed or freed while it was being published; let nothing "
        "write to the weights until publish returns, which with wait=False is "
        "after one copy",
        name);
}

static PyObject *refuse_change(PyObject *Py_UNUSED(module), PyObject *name) {
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    return text ? tensor_refuse_change(text) : NULL;
}

/* Gives -1 for a value whose changes are not counted. */
static PyObject *change_counts(PyObject *Py_UNUSED(module), PyObject *values) {
    Py_ssize_t count = PyList_Size(values);
    PyObject *counts = count >= 0 ? PyList_New(count) : NULL;
    for (Py_ssize_t i = 0; counts && i < count; i++) {
        PyObject *value = PyList_GetItem(values, i);
        PyObject *number =
            PyLong_FromLongLong(tensor_counts_changes(value) ? tensor_change_count(value) : -1);
        if (!number || PyList_SetItem(counts, i, number) < 0) {
            Py_CLEAR(counts);
        }
    }
    return counts;
}

/* Those of a list that are PyTorch's. */
static PyObject *torch_tensors(PyObject *Py_UNUSED(module), PyObject *values) {
    Py_ssize_t count = PyList_Size(values);
    PyObject *found = count >= 0 ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; found && i < count; i++) {
        PyObject *value = PyList_GetItem(values, i);
        if (tensor_kind_of(value) == TENSOR_TORCH && PyList_Append(found, value) < 0) {
            Py_CLEAR(found);
        }
    }
    return found;
}

static PyObject *tuple_of_sizes(const int64_t *sizes, int32_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (int32_t i = 0; tuple && i < count; i++) {
        PyObject *size = PyLong_FromLongLong(sizes[i]);
        if (!size || PyTuple_SetItem(tuple, i, size) < 0) {
            Py_CLEAR(tuple);
        }
    }
    return tuple;
}

PyObject *tensor_describe(const wsync_view *view) {
    return Py_BuildValue("NiiNNN", module_text(view->name), (int)view->dtype, (int)view->device,
                         tuple_of_sizes(view->shape, view->ndim),
                         view->strides ? tuple_of_sizes(view->strides, view->ndim)
                                       : Py_NewRef(Py_None),
                         PyLong_FromVoidPtr(view->data));
}

static void adopt(framework *self, PyObject *type, PyObject *dtypes) {
    framework old = *self;
    *self = (framework){(PyTypeObject *)Py_NewRef(type), Py_NewRef(dtypes)};
    Py_XDECREF((PyObject *)old.type);
    Py_XDECREF(old.dtypes);
}

static PyObject *use_torch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *dtypes = NULL;
    PyObject *parameter = NULL;
    PyObject *capsule = NULL;
    PyObject *example = NULL;
    PyObject *type = NULL;
    unsigned long long record = 0;
    if (!PyArg_ParseTuple(arguments, "O!OO!OOK", &PyType_Type, &type, &parameter, &PyDict_Type,
                          &dtypes, &capsule, &example, &record)) {
        return NULL;
    }
    torch_metadata_open(example, as_pointer(record));
    torch_exchange = NULL;
    torch_parameter = Py_NewRef(parameter);
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
        const DLPackExchangeAPI *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        torch_exchange = exchange->header.version.major == DLPACK_MAJOR_VERSION &&
                                 exchange->dltensor_from_py_object_no_sync
                             ? exchange
                             : NULL;
    }
    adopt(&torch, type, dtypes);
    return Py_NewRef(Py_None);
}

static PyObject *use_numpy(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *type = NULL;
    PyObject *dtypes = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyType_Type, &type, &PyDict_Type, &dtypes)) {
        return NULL;
    }
    adopt(&numpy, type, dtypes);
    return Py_NewRef(Py_None);
}

bool tensor_install(PyObject *module) {
    static PyMethodDef functions[] = {
        {"use_torch", use_torch, METH_VARARGS, NULL},
        {"ordinary_device", ordinary_device, METH_O, NULL},
        {"torch_tensors", torch_tensors, METH_O, NULL},
        {"change_counts", change_counts, METH_O, NULL},
        {"refuse_change", refuse_change, METH_O, NULL},
        {"use_numpy", use_numpy, METH_VARARGS, NULL},
        {0},
    };
    return module_intern(&attributes.array_struct, "__array_struct__") &&
           module_intern(&attributes.base, "base") &&
           module_intern(&attributes.is_inference, "is_inference") &&
           module_intern(&attributes.version, "_version") &&
           module_intern(&attributes.data_ptr, "data_ptr") &&
           module_intern(&attributes.dtype, "dtype") &&
           module_intern(&attributes.get_device, "get_device") &&
           module_intern(&attributes.is_conj, "is_conj") &&
           module_intern(&attributes.is_neg, "is_neg") &&
           module_intern(&attributes.is_pinned, "is_pinned") &&
           module_intern(&attributes.nbytes, "nbytes") &&
           module_intern(&attributes.untyped_storage, "untyped_storage") &&
           module_intern(&attributes.shape, "shape") &&
           module_intern(&attributes.stride, "stride") &&
           PyModule_AddFunctions(module, functions) == 0;
}

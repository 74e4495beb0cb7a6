#include "python/extension/tensors/borrow.h"

#include "python/extension/tensors/dlpack_dtype.h"
#include "python/extension/tensors/tensor.h"

typedef struct borrowed {
    DLManagedTensor managed; /* its manager_ctx is the memory's owner, or NULL */
    int64_t shape[WSYNC_MAX_DIMS];
    int64_t strides[WSYNC_MAX_DIMS];
} borrowed;

/* Called from any thread, with or without the GIL. */
static void delete_borrowed(DLManagedTensor *managed) {
    if (managed->manager_ctx && Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF((PyObject *)managed->manager_ctx);
        PyGILState_Release(state);
    }
    free(managed);
}

/* Whoever takes the tensor renames the capsule, and then calls the deleter itself. */
static void delete_if_unused(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        delete_borrowed(PyCapsule_GetPointer(capsule, "dltensor"));
    }
}

static bool fill(borrowed *self, PyObject *arguments) {
    DLTensor *tensor = &self->managed.dl_tensor;
    unsigned long long address = 0;
    int dtype = 0;
    int device = 0;
    PyObject *shape = NULL;
    PyObject *strides = NULL;
    PyObject *owner = NULL;
    if (!PyArg_ParseTuple(arguments, "KiiOOO", &address, &dtype, &device, &shape, &strides,
                          &owner) ||
        (strides != Py_None && !tensor_read_sizes(strides, self->strides, &tensor->ndim)) ||
        !tensor_read_sizes(shape, self->shape, &tensor->ndim)) {
        return false;
    }
    if (!dlpack_dtype_from_library((wsync_dtype)dtype, &tensor->dtype)) {
        module_raise(WSYNC_ERR_UNSUPPORTED, "DLPack has no dtype %d", dtype);
        return false;
    }
    int64_t row_major = 1;
    for (int32_t i = tensor->ndim - 1; strides == Py_None && i >= 0; i--) {
        self->strides[i] = row_major;
        row_major *= self->shape[i] ? self->shape[i] : 1;
    }
    tensor->data = as_pointer(address);
    tensor->device.device_type = device == WSYNC_CPU ? kDLCPU : kDLCUDA;
    tensor->device.device_id = device == WSYNC_CPU ? 0 : WSYNC_CUDA_ORDINAL(device);
    tensor->shape = self->shape;
    tensor->strides = self->strides;
    self->managed.manager_ctx = owner == Py_None ? NULL : Py_NewRef(owner);
    self->managed.deleter = delete_borrowed;
    return true;
}

static PyObject *borrow(PyObject *Py_UNUSED(module), PyObject *arguments) {
    borrowed *self = calloc(1, sizeof *self);
    if (!self) {
        return PyErr_NoMemory();
    }
    PyObject *capsule =
        fill(self, arguments) ? PyCapsule_New(self, "dltensor", delete_if_unused) : NULL;
    if (!capsule) {
        delete_borrowed(&self->managed);
    }
    return capsule;
}

bool borrow_install(PyObject *module) {
    static PyMethodDef functions[] = {{"borrow", borrow, METH_VARARGS, NULL}, {0}};
    return PyModule_AddFunctions(module, functions) == 0;
}

/* A group's calls, one for one. All but `place` need the handle held. */
#include "python/extension/handle.h"
#include "python/extension/tensors/tensor.h"

#include <weightsync/collective.h>

static wsync_status open_group(const wsync_settings *settings, void **pointer, wsync_error *error) {
    wsync_group *opened = NULL;
    wsync_status status = wsync_group_open(settings, &opened, error);
    *pointer = opened;
    return status;
}

static void close_group(void *pointer) {
    wsync_group_close(pointer);
}

static void cancel_group(void *pointer) {
    wsync_group_cancel(pointer);
}

static PyObject *group_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    static const handle_kind kind = {"group", WSYNC_ROLE_GROUP, open_group, close_group,
                                     cancel_group};
    return handle_open(type, &kind, arguments);
}

/* Gives (rank, world_size). */
static PyObject *group_place(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    return handle_check(self) ? Py_BuildValue("ii", wsync_group_rank(self->pointer),
                                              wsync_group_world_size(self->pointer))
                              : NULL;
}

/* Takes a dict, which the package fills with the owners of registered memory. */
static PyObject *group_keep(PyObject *object, PyObject *owners) {
    handle_keep((handle *)object, owners);
    return Py_NewRef(Py_None);
}

static PyObject *group_prepare(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    int device = 0;
    if (!PyArg_ParseTuple(arguments, "i", &device) || !handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status = wsync_group_prepare(self->pointer, device, &error);
    return handle_end_call(self, status, &error);
}

static PyObject *group_synchronize(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    unsigned long long stream = 0;
    if (!PyArg_ParseTuple(arguments, "K", &stream) || !handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status = wsync_group_synchronize(self->pointer, as_pointer(stream), &error);
    return handle_end_call(self, status, &error);
}

static PyObject *group_barrier(PyObject *object, PyObject *Py_UNUSED(arguments)) {
    handle *self = (handle *)object;
    if (!handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status = wsync_group_barrier(self->pointer, &error);
    return handle_end_call(self, status, &error);
}

typedef struct operand {
    tensor_layout layout;
    wsync_view view;
} operand;

/* For the format "O&": reads (name, tensor, whether it is written). */
static int read_operand(PyObject *tuple, void *result) {
    operand *self = result;
    PyObject *name = NULL;
    PyObject *tensor = NULL;
    int writable = 0;
    return PyArg_ParseTuple(tuple, "OOp", &name, &tensor, &writable) &&
           tensor_view(name, tensor, writable, &self->layout, &self->view);
}

static PyObject *group_broadcast(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    operand tensor;
    int source = 0;
    unsigned long long stream = 0;
    if (!PyArg_ParseTuple(arguments, "O&iK", read_operand, &tensor, &source, &stream) ||
        !handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status =
        wsync_group_broadcast(self->pointer, &tensor.view, source, as_pointer(stream), &error);
    return handle_end_call(self, status, &error);
}

/* Both take an input, an output, a number (the dimension, or the reduction) and a stream. */
static PyObject *combine(handle *self, PyObject *arguments, bool gather) {
    operand input;
    operand output;
    int number = 0;
    unsigned long long stream = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&iK", read_operand, &input, read_operand, &output, &number,
                          &stream) ||
        !handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status =
        gather ? wsync_group_all_gather(self->pointer, &input.view, &output.view, number,
                                        as_pointer(stream), &error)
               : wsync_group_all_reduce(self->pointer, &input.view, &output.view,
                                        (wsync_reduction)number, as_pointer(stream), &error);
    return handle_end_call(self, status, &error);
}

static PyObject *group_all_gather(PyObject *object, PyObject *arguments) {
    return combine((handle *)object, arguments, true);
}

static PyObject *group_all_reduce(PyObject *object, PyObject *arguments) {
    return combine((handle *)object, arguments, false);
}

/* Allocates if the address is 0, and otherwise registers. Gives (buffer, list of addresses). */
static PyObject *group_share(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    int device = 0;
    unsigned long long address = 0;
    unsigned long long size = 0;
    if (!PyArg_ParseTuple(arguments, "iKK", &device, &address, &size) || !handle_check(self)) {
        return NULL;
    }
    const wsync_shared_buffer *buffer = NULL;
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status =
        address ? wsync_group_register(self->pointer, device, as_pointer(address), size, &buffer,
                                       &error)
                : wsync_group_shared_buffer(self->pointer, device, size, &buffer, &error);
    PyObject *done = handle_end_call(self, status, &error);
    if (!done) {
        return NULL;
    }
    Py_DECREF(done);
    int32_t count = wsync_group_world_size(self->pointer);
    PyObject *pointers = PyList_New(count);
    for (int32_t rank = 0; pointers && rank < count; rank++) {
        PyObject *pointer = PyLong_FromVoidPtr(buffer->pointers[rank]);
        if (!pointer || PyList_SetItem(pointers, rank, pointer) < 0) {
            Py_CLEAR(pointers);
        }
    }
    return Py_BuildValue("KN", (unsigned long long)(uintptr_t)buffer, pointers);
}

static PyObject *group_free(PyObject *object, PyObject *arguments) {
    handle *self = (handle *)object;
    unsigned long long buffer = 0;
    if (!PyArg_ParseTuple(arguments, "K", &buffer) || !handle_check(self)) {
        return NULL;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    handle_begin_call(self);
    wsync_status status = wsync_group_free(self->pointer, as_pointer(buffer), &error);
    return handle_end_call(self, status, &error);
}

bool group_install(PyObject *module) {
    static PyMethodDef methods[] = {
        {"place", group_place, METH_NOARGS, NULL},
        {"keep", group_keep, METH_O, NULL},
        {"prepare", group_prepare, METH_VARARGS, NULL},
        {"synchronize", group_synchronize, METH_VARARGS, NULL},
        {"barrier", group_barrier, METH_NOARGS, NULL},
        {"broadcast", group_broadcast, METH_VARARGS, NULL},
        {"all_gather", group_all_gather, METH_VARARGS, NULL},
        {"all_reduce", group_all_reduce, METH_VARARGS, NULL},
        {"share", group_share, METH_VARARGS, NULL},
        {"free", group_free, METH_VARARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {{Py_tp_new, group_new}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"weightsync._native.Group", sizeof(handle), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    return module_add_type(module, &spec, handle_type()) != NULL;
}

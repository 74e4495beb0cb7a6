#include "python/extension/stream.h"

#include "common/device/device.h"
#include "common/settings/settings.h"
#include "python/extension/handle.h"

/* Takes a held handle, whose `timeout` bounds the wait. */
static PyObject *synchronize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    handle *self = NULL;
    int gpu = 0;
    unsigned long long stream = 0;
    if (!PyArg_ParseTuple(arguments, "O!iK", handle_type(), &self, &gpu, &stream)) {
        return NULL;
    }
    int64_t timeout = settings_values(self->settings)->timeout;
    wsync_error error = WSYNC_ERROR_INIT;
    waiter cancel;
    waiter_init(&cancel, handle_observe, self);
    handle_begin_call(self);
    wsync_status status = device_check(WSYNC_CUDA(gpu), &error);
    if (status == WSYNC_OK) {
        status =
            device_wait_for_stream(WSYNC_CUDA(gpu), as_pointer(stream), timeout, &cancel, &error);
    }
    return handle_end_call(self, status, &error);
}

/* False in a build without CUDA, whatever PyTorch sees. */
static PyObject *sees_gpu(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyBool_FromLong(device_check(WSYNC_CUDA(0), NULL) == WSYNC_OK);
}

bool stream_install(PyObject *module) {
    static PyMethodDef functions[] = {
        {"sees_gpu", sees_gpu, METH_NOARGS, NULL},
        {"synchronize", synchronize, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions) == 0;
}

#include "python/extension/module.h"

static PyObject *make_error;
static PyObject *make_reason;

PyTypeObject *module_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpecWithBases(spec, (PyObject *)base);
    if (type && PyModule_AddType(module, type) < 0) {
        Py_CLEAR(type);
    }
    return type;
}

void module_free_object(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF((PyObject *)type);
}

PyObject *module_raise(wsync_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    PyObject *message = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    PyObject *error =
        message ? PyObject_CallFunction(make_error, "iN", (int)status, message) : NULL;
    if (error) {
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_DECREF(error);
    }
    return NULL;
}

wsync_status module_describe_exception(wsync_error *error) {
    PyObject *type = NULL;
    PyObject *value = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject *reason = PyObject_CallFunctionObjArgs(make_reason, value, NULL);
    const char *text = reason ? PyBytes_AsString(reason) : NULL;
    error->status = WSYNC_ERR_ABORTED;
    snprintf(error->message, sizeof error->message, "%s", text ? text : "an exception was raised");
    Py_XDECREF(reason);
    PyErr_Restore(type, value, traceback);
    return error->status;
}

PyObject *module_text(const char *text) {
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
}

const char *module_utf8(PyObject *text, const char *what) {
    Py_ssize_t size = 0;
    const char *bytes = PyUnicode_Check(text) ? PyUnicode_AsUTF8AndSize(text, &size) : NULL;
    if (bytes && strlen(bytes) == (size_t)size) {
        return bytes;
    }
    PyErr_Clear();
    module_raise(WSYNC_ERR_INVALID, "%s must be a str of valid Unicode with no NUL, not %.200R",
                 what, text);
    return NULL;
}

uint64_t *module_numbers(PyObject *tuple, size_t *count) {
    *count = (size_t)PyTuple_Size(tuple);
    uint64_t *numbers = calloc(*count + 1, sizeof *numbers);
    if (!numbers) {
        PyErr_NoMemory();
        return NULL;
    }
    for (size_t i = 0; i < *count; i++) {
        numbers[i] = PyLong_AsUnsignedLongLong(PyTuple_GetItem(tuple, (Py_ssize_t)i));
        if (PyErr_Occurred()) {
            free(numbers);
            return NULL;
        }
    }
    return numbers;
}

bool module_intern(PyObject **result, const char *text) {
    *result = PyUnicode_InternFromString(text);
    return *result != NULL;
}

bool module_find_errors(void) {
    PyObject *errors = PyImport_ImportModule("weightsync._errors");
    make_error = errors ? PyObject_GetAttrString(errors, "from_status") : NULL;
    make_reason = make_error ? PyObject_GetAttrString(errors, "reason_for_peer") : NULL;
    Py_XDECREF(errors);
    return make_reason != NULL;
}

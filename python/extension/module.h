/* Errors, text and types, for every file of the extension. Include it first: it includes Python.h.
 *
 * Every function here needs the GIL unless it says otherwise, and reports a failure as Python's own
 * do: NULL or false, with an exception set. Only the weightsync package calls the extension.
 * Each NAME_install adds one file's types and functions to the module. */
#ifndef PYTHON_EXTENSION_MODULE_H
#define PYTHON_EXTENSION_MODULE_H

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <weightsync/weightsync.h>

/* Adds a type to the module, and gives a reference that lasts. `base` is optional. */
PyTypeObject *module_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base);
/* The last step of a type's deallocator. */
void module_free_object(PyObject *object);

/* Imports weightsync._errors, which the next two functions need. */
bool module_find_errors(void);

/* Raises the subclass of weightsync.Error for `status`. Always gives NULL. */
PyObject *module_raise(wsync_status status, const char *format, ...);

/* Puts the text of the exception, which stays set, in `error`, as a peer should see it. */
wsync_status module_describe_exception(wsync_error *error);

/* Text from the library, with any bytes that are not UTF-8 escaped. */
PyObject *module_text(const char *text);
/* The UTF-8 of a str that has no NUL in it, valid as long as the str. `what` is for the error. */
const char *module_utf8(PyObject *text, const char *what);
/* The ints of a tuple, for the caller to free. */
uint64_t *module_numbers(PyObject *tuple, size_t *count);
/* A str that lasts as long as the process. */
bool module_intern(PyObject **result, const char *text);

/* cudaStreamLegacy. To the library, NULL may mean that no GPU is involved. */
#define DEFAULT_STREAM 1

/* Python gives addresses and streams as ints, which the format "K" reads. */
static inline void *as_pointer(unsigned long long address) {
    return (void *)(uintptr_t)address;
}

#endif

/* The entry point of the module weightsync._native. */
#include "python/extension/handle.h"
#include "python/extension/log.h"
#include "python/extension/producer.h"
#include "python/extension/settings.h"
#include "python/extension/stream.h"
#include "python/extension/tensors/borrow.h"
#include "python/extension/tensors/module_cache.h"
#include "python/extension/tensors/table.h"

/* DTYPES maps each dtype's name to its number and its width in bits. */
static bool add_dtypes(PyObject *module) {
    PyObject *dtypes = PyDict_New();
    bool ok = dtypes != NULL;
    for (wsync_dtype dtype = WSYNC_BOOL; ok && wsync_dtype_name(dtype); dtype++) {
        PyObject *row = Py_BuildValue("iI", (int)dtype, wsync_dtype_bits(dtype));
        ok = row && PyDict_SetItemString(dtypes, wsync_dtype_name(dtype), row) == 0;
        Py_XDECREF(row);
    }
    ok = ok && PyModule_AddObjectRef(module, "DTYPES", dtypes) == 0;
    Py_XDECREF(dtypes);
    return ok;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "weightsync._native",
                                     .m_size = -1};
    PyObject *module = PyModule_Create(&definition);
    if (module && module_find_errors() && add_dtypes(module) &&
        PyModule_AddStringConstant(module, "VERSION", wsync_version()) == 0 &&
        PyModule_AddIntMacro(module, DEFAULT_STREAM) == 0 && log_install() &&
        tensor_install(module) && borrow_install(module) && table_install(module) &&
        module_cache_install(module) && handle_install(module) && producer_install(module) &&
        delivery_install(module) && consumer_install(module) && group_install(module) &&
        relay_install(module) && stream_install(module) && settings_install(module)) {
        return module;
    }
    Py_XDECREF(module);
    return NULL;
}

/* Settings as the package gives them: a file or None, and a dict of str to str. */
#ifndef PYTHON_EXTENSION_SETTINGS_H
#define PYTHON_EXTENSION_SETTINGS_H

#include "python/extension/module.h"

bool settings_install(PyObject *module);

/* *made starts as NULL, and the caller destroys it even after a failure. */
bool settings_read(wsync_role role, PyObject *file, PyObject *values, wsync_settings **made);

#endif

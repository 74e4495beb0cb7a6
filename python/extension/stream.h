/* Waits for a GPU stream, for arrays whose framework does not order its work after that stream. */
#ifndef PYTHON_EXTENSION_STREAM_H
#define PYTHON_EXTENSION_STREAM_H

#include "python/extension/module.h"

bool stream_install(PyObject *module);

#endif

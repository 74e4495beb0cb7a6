/* Notices any change to a tree of PyTorch modules, and while there is none, gives the tree's
 * tensors without walking it. */
#ifndef PYTHON_EXTENSION_TENSORS_MODULE_CACHE_H
#define PYTHON_EXTENSION_TENSORS_MODULE_CACHE_H

#include "python/extension/module.h"

bool module_cache_install(PyObject *module);

#endif

/* Wraps memory that the library owns in a DLPack capsule, from which PyTorch makes a tensor. */
#ifndef PYTHON_EXTENSION_TENSORS_BORROW_H
#define PYTHON_EXTENSION_TENSORS_BORROW_H

#include "python/extension/module.h"

bool borrow_install(PyObject *module);

#endif

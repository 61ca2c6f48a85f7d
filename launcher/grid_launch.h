// The entry point of kernel[grid]: binds one launch's arguments, and submits it.
#pragma once

#include "python.h"

namespace sglang::launcher {

PyObject* launch(PyObject* module, PyObject* const* arguments, Py_ssize_t count);

}  // namespace sglang::launcher

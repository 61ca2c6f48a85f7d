// The key under which kernel[grid] remembers the variant that suits a call's arguments.
#pragma once

#include "python.h"

namespace sglang::launcher {

PyObject* classify(PyObject* module, PyObject* const* arguments, Py_ssize_t count);

}  // namespace sglang::launcher

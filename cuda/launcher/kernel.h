// `kernel[grid](args)`. The caller gives the grid, so only the choice of variant needs a cache,
// and its key is far coarser than a plan's: a new row count or seed is no miss.
#pragma once

#include "python.h"

namespace sglang::launcher {

PyObject* classify(PyObject* module, PyObject* const* arguments, Py_ssize_t count);
PyObject* launch(PyObject* module, PyObject* const* arguments, Py_ssize_t count);

}  // namespace sglang::launcher

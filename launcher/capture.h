// What graphs/capture.py needs to know of a stream capture, and torch does not tell.
#pragma once

#include "python.h"

namespace sglang::launcher {

PyObject* captured_nodes(PyObject* module, PyObject* stream);
PyObject* restart_capture(PyObject* module, PyObject* stream);

}  // namespace sglang::launcher

// The entry point of an op: finds the plan for a call's signature, and runs it.
#pragma once

#include "python.h"

namespace sglang::launcher {

PyObject* make_dispatcher(PyObject* module, PyObject* args);

}  // namespace sglang::launcher

#include "launch.h"

#include <cmath>
#include <cstring>

namespace sglang::launcher {
namespace {

bool fits(const Param& param, int64_t value) {
  if (param.kind == Param::kUnsigned)
    return value >= 0 && (param.bits == 64 || !(value >> param.bits));
  const int64_t high = value >> (param.bits - 1);
  return high == 0 || high == -1;
}

}  // namespace

Grid read_grid(const Function& function, PyObject* sizes) {
  constexpr int64_t kLimits[3] = {INT32_MAX, UINT16_MAX, UINT16_MAX};
  if (!PySequence_Check(sizes)) {
    fail(PyExc_TypeError, "%s: the grid must be a tuple such as (blocks,), not %R",
         function.label.c_str(), sizes);
  }
  const Ref axes = own(PySequence_Tuple(sizes));
  Grid grid;
  for (Py_ssize_t axis = 0; axis < tuple_size(axes.get()); ++axis) {
    const int64_t blocks = to_int(item(axes.get(), axis));
    if (axis >= 3 || blocks < 0 || blocks > kLimits[axis]) {
      fail(PyExc_ValueError, "%s: the grid %R is past CUDA's limit of (2147483647, 65535, 65535)",
           function.label.c_str(), sizes);
    }
    grid.blocks[axis] = blocks;
  }
  return grid;
}

uint64_t encode_int(const Function& function, const Param& param, PyObject* argument) {
  int overflow;
  uint64_t value = PyLong_AsLongLongAndOverflow(argument, &overflow);
  if (PyErr_Occurred()) throw PythonError{};
  bool fitting = !overflow && fits(param, value);
  if (overflow > 0 && param.kind == Param::kUnsigned && param.bits == 64) {
    value = PyLong_AsUnsignedLongLong(own(PyNumber_Index(argument)).get());
    fitting = !PyErr_Occurred();
    PyErr_Clear();
  }
  if (!fitting) {
    fail(PyExc_ValueError, "%s: %s = %S does not fit in %d %sbits", function.label.c_str(),
         param.name.c_str(), argument, param.bits,
         param.kind == Param::kUnsigned ? "unsigned " : "");
  }
  if (value % param.divisor != 0) {  // a power of two, so the sign does not matter
    fail(PyExc_ValueError, "%s: %s = %S is not a multiple of %lld", function.label.c_str(),
         param.name.c_str(), argument, static_cast<long long>(param.divisor));
  }
  return value;
}

uint64_t encode_float(const Param& param, double value) {
  uint64_t slot = 0;
  if (param.bits == 64) {
    std::memcpy(&slot, &value, sizeof value);
  } else {
    const float narrow = static_cast<float>(value);
    std::memcpy(&slot, &narrow, sizeof narrow);
  }
  return slot;
}

double to_double(PyObject* argument) {
  const double value = PyFloat_AsDouble(argument);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

bool overflows_float32(double value) {
  return std::isinf(static_cast<float>(value)) && !std::isinf(value);
}

void require_aligned(const Function& function, const Param& param, uint64_t address) {
  if (address % param.divisor != 0) {
    fail(PyExc_ValueError, "%s: %s is not aligned to %lld bytes", function.label.c_str(),
         param.name.c_str(), static_cast<long long>(param.divisor));
  }
}

void submit(const Function& function, const Grid& grid, bool pdl, CUstream stream,
            uint64_t* values) {
  void* pointers[kMaxParams];
  for (size_t i = 0; i < function.params.size(); ++i) pointers[i] = &values[i];
  CUlaunchAttribute overlap;
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{};
  config.gridDimX = grid.blocks[0];
  config.gridDimY = grid.blocks[1];
  config.gridDimZ = grid.blocks[2];
  config.blockDimX = function.threads;
  config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = function.dynamic_shared;
  config.hStream = stream;
  config.attrs = &overlap;
  config.numAttrs = pdl;

  // A launch blocks while the stream's queue is full; other threads should not wait with it.
  const Driver& cuda = driver();
  PyThreadState* thread = PyEval_SaveThread();
  const CUresult result = cuda.cuLaunchKernelEx(&config, function.handle, pointers, nullptr);
  PyEval_RestoreThread(thread);
  check(result, "cuLaunchKernelEx", function.label.c_str());
}

}  // namespace sglang::launcher

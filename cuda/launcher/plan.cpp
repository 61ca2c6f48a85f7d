#include "plan.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace sglang::launcher {
namespace {

int64_t dense_bytes(PyObject* layout) {
  int64_t bytes = to_int(own(PyObject_GetAttrString(item(layout, 1), "itemsize")).get());
  PyObject* shape = item(layout, 2);
  for (Py_ssize_t dim = 0; dim < tuple_size(shape); ++dim) bytes *= to_int(item(shape, dim));
  return bytes;
}

uint64_t encode_int(const Function& function, const Param& param, PyObject* argument) {
  int overflow;
  const int64_t value = PyLong_AsLongLongAndOverflow(argument, &overflow);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  const bool narrow = param.kind == Param::kInt32;
  if (overflow || (narrow && value != static_cast<int32_t>(value))) {
    fail(PyExc_ValueError, "%s: %s = %S does not fit in %d bits", function.label.c_str(),
         param.name.c_str(), argument, narrow ? 32 : 64);
  }
  if (value % param.divisor != 0) {
    fail(PyExc_ValueError, "%s: %s = %S is not a multiple of %lld", function.label.c_str(),
         param.name.c_str(), argument, static_cast<long long>(param.divisor));
  }
  return value;
}

uint64_t encode_float(const Function& function, const Param& param, PyObject* argument) {
  const double wide = PyFloat_AsDouble(argument);
  if (wide == -1 && PyErr_Occurred()) throw PythonError{};
  const float value = static_cast<float>(wide);
  if (std::isinf(value) && !std::isinf(wide)) {
    fail(PyExc_ValueError, "%s: %s = %S does not fit in float32", function.label.c_str(),
         param.name.c_str(), argument);
  }
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

// False if the grid is empty.
bool read_grid(const Function& function, PyObject* sizes, unsigned (&grid)[3]) {
  constexpr int64_t kLimits[3] = {INT32_MAX, UINT16_MAX, UINT16_MAX};
  const Py_ssize_t axes = tuple_size(sizes);
  for (Py_ssize_t axis = 0; axis < axes; ++axis) {
    const int64_t blocks = to_int(item(sizes, axis));
    if (axis >= 3 || blocks < 0 || blocks > kLimits[axis]) {
      fail(PyExc_ValueError, "%s: the grid %R is past CUDA's limit of (2147483647, 65535, 65535)",
           function.label.c_str(), sizes);
    }
    grid[axis] = blocks;
  }
  return grid[0] && grid[1] && grid[2];
}

}  // namespace

Plan::Plan(PyObject* launches, const TensorView* tensors, int count, int device) {
  for (Py_ssize_t i = 0; i < tuple_size(launches); ++i) {
    PyObject* fields = item(launches, i);
    Launch launch;
    launch.owner = share(item(fields, 0));
    const Function& function = *(launch.function = &from_capsule<Function>(launch.owner.get()));
    const char* label = function.label.c_str();
    if (function.device != device) fail(PyExc_ValueError, "%s is loaded on another device", label);
    if (!read_grid(function, item(fields, 1), launch.grid)) continue;
    launch.pdl = function.supports_pdl && item(fields, 3) != Py_False;

    PyObject* arguments = item(fields, 2);
    const Py_ssize_t expected =
        std::count_if(function.params.begin(), function.params.end(),
                      [](const Param& param) { return param.kind != Param::kHidden; });
    if (tuple_size(arguments) != expected) {
      fail(PyExc_TypeError, "%s takes %zd arguments, not %zd", label, expected,
           tuple_size(arguments));
    }
    launch.values.reserve(function.params.size());
    Py_ssize_t next = 0;
    for (const Param& param : function.params) {
      if (param.kind == Param::kHidden) {
        launch.values.push_back(0);
      } else if (param.kind == Param::kPointer) {
        bind_pointer(launch, param, item(arguments, next++), tensors, count);
      } else {
        const auto encode = param.kind == Param::kFloat ? encode_float : encode_int;
        launch.values.push_back(encode(function, param, item(arguments, next++)));
      }
    }
    launches_.push_back(std::move(launch));
  }
}

void Plan::bind_pointer(Launch& launch, const Param& param, PyObject* argument,
                        const TensorView* tensors, int count) {
  const char* label = launch.function->label.c_str();
  const char* name = param.name.c_str();
  uint64_t offset = 0, address = 0;
  if (Py_TYPE(argument) == reinterpret_cast<PyTypeObject*>(hooks.layout_type)) {
    if (param.dtype.get() != Py_None && param.dtype.get() != item(argument, 1)) {
      fail(PyExc_TypeError, "%s: %s must be %S, not %S", label, name, param.dtype.get(),
           item(argument, 1));
    }
    const int64_t position = to_int(item(argument, 0));
    if (position < 0) {
      offset = address = ~position;
      scratch_bytes_ = std::max<int64_t>(scratch_bytes_, offset + dense_bytes(argument));
    } else if (position < count && tensors[position].ndim >= 0) {
      address = tensors[position].address;
    } else {
      fail(PyExc_ValueError, "%s: %s is not a tensor of this call", label, name);
    }
    launch.relocations.push_back(
        {launch.values.size(), position < 0 ? kScratch : static_cast<int>(position)});
  } else if (argument != Py_None) {
    fail(PyExc_TypeError, "%s: %s must be a tensor, not %R", label, name, argument);
  }
  if (address % param.divisor != 0) {
    fail(PyExc_ValueError, "%s: %s is not aligned to %lld bytes", label, name,
         static_cast<long long>(param.divisor));
  }
  launch.values.push_back(offset);
}

void Plan::run(const TensorView* tensors, PyObject* lead, const TensorView& lead_view) const {
  if (launches_.empty()) return;

  // torch's allocator is ordered by stream, so the block may be freed as soon as it is launched.
  Ref scratch;
  TensorView scratch_view;
  scratch_view.address = 0;
  if (scratch_bytes_ > 0) {
    scratch = own(PyObject_CallFunction(hooks.allocate, "OL", lead, scratch_bytes_));
    if (!read_cuda_tensor(scratch.get(), scratch_view)) {
      fail(PyExc_RuntimeError, "%s", "scratch memory was not allocated as a plain CUDA tensor");
    }
  }

  CUlaunchAttribute overlap;
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{};
  config.hStream = current_stream(lead_view);
  config.blockDimY = config.blockDimZ = 1;
  config.attrs = &overlap;

  const Driver& cuda = driver();
  const ContextScope scope(launches_.front().function->context);
  for (const Launch& launch : launches_) {
    uint64_t values[kMaxParams];
    void* pointers[kMaxParams];
    for (size_t i = 0; i < launch.values.size(); ++i) {
      values[i] = launch.values[i];
      pointers[i] = &values[i];
    }
    for (const auto [param, tensor] : launch.relocations) {
      values[param] += (tensor == kScratch ? scratch_view : tensors[tensor]).address;
    }
    const Function& function = *launch.function;
    config.gridDimX = launch.grid[0];
    config.gridDimY = launch.grid[1];
    config.gridDimZ = launch.grid[2];
    config.blockDimX = function.threads;
    config.sharedMemBytes = function.dynamic_shared;
    config.numAttrs = launch.pdl;

    // A launch blocks while the stream's queue is full; other threads should not wait with it.
    PyThreadState* thread = PyEval_SaveThread();
    const CUresult result = cuda.cuLaunchKernelEx(&config, function.handle, pointers, nullptr);
    PyEval_RestoreThread(thread);
    check(result, "cuLaunchKernelEx", function.label.c_str());
  }
}

}  // namespace sglang::launcher

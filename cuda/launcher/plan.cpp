#include "plan.h"

#include <algorithm>

namespace sglang::launcher {
namespace {

int64_t dense_bytes(PyObject* layout) {
  int64_t bytes = to_int(own(PyObject_GetAttrString(item(layout, 1), "itemsize")).get());
  PyObject* shape = item(layout, 2);
  for (Py_ssize_t dim = 0; dim < tuple_size(shape); ++dim) bytes *= to_int(item(shape, dim));
  return bytes;
}

uint64_t encode_scalar(const Function& function, const Param& param, PyObject* argument) {
  if (param.kind != Param::kFloat) return encode_int(function, param, argument);
  const double value = to_double(argument);
  if (param.bits == 32 && overflows_float32(value)) {
    fail(PyExc_ValueError, "%s: %s = %S does not fit in float32", function.label.c_str(),
         param.name.c_str(), argument);
  }
  return encode_float(param, value);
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
    launch.grid = read_grid(function, item(fields, 1));
    if (launch.grid.empty()) continue;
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
        launch.values.push_back(encode_scalar(function, param, item(arguments, next++)));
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
  require_aligned(*launch.function, param, address);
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

  const CUstream stream = current_stream(lead_view);
  const ContextScope scope(launches_.front().function->context);
  for (const Launch& launch : launches_) {
    uint64_t values[kMaxParams];
    std::copy(launch.values.begin(), launch.values.end(), values);
    for (const auto [param, tensor] : launch.relocations) {
      values[param] += (tensor == kScratch ? scratch_view : tensors[tensor]).address;
    }
    submit(*launch.function, launch.grid, launch.pdl, stream, values);
  }
}

}  // namespace sglang::launcher

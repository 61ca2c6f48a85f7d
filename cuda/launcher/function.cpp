#include "function.h"

namespace sglang::launcher {
namespace {

std::vector<Param> read_params(PyObject* tuple, const char* label) {
  std::vector<Param> params;
  if (static_cast<size_t>(tuple_size(tuple)) > kMaxParams) {
    fail(PyExc_ValueError, "%s has more than %zu parameters", label, kMaxParams);
  }
  for (Py_ssize_t i = 0; i < tuple_size(tuple); ++i) {
    const char* name;
    int kind, bits, divisor;
    PyObject* dtype;
    if (!PyArg_ParseTuple(item(tuple, i), "sCiiO", &name, &kind, &bits, &divisor, &dtype)) {
      throw PythonError{};
    }
    if (divisor < 1 || divisor > 16)
      fail(PyExc_ValueError, "%s: %s has a bad divisor", label, name);
    params.push_back({name, static_cast<Param::Kind>(kind), bits, divisor, share(dtype)});
  }
  return params;
}

// The limit belongs to the CUDA function, which several variants may share, so it only ever rises.
void allow_shared_memory(const Function& function) {
  constexpr auto kLimit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  const char* label = function.label.c_str();
  int allowed;
  check(driver().cuFuncGetAttribute(&allowed, kLimit, function.handle), "cuFuncGetAttribute",
        label);
  if (function.dynamic_shared <= static_cast<unsigned>(allowed)) return;
  check(driver().cuFuncSetAttribute(function.handle, kLimit, function.dynamic_shared),
        "cuFuncSetAttribute", label);
}

}  // namespace

// Code stays loaded until the process ends: a captured graph may hold on to it.
PyObject* load_library(PyObject*, PyObject* args) {
  return guarded([&] {
    const char *image, *label;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#s", &image, &size, &label)) throw PythonError{};
    auto library = std::make_unique<Library>();
    const RelaxedCaptureScope relaxed;
    check(driver().cuLibraryLoadData(&library->handle, image, nullptr, nullptr, 0, nullptr, nullptr,
                                     0),
          "cuLibraryLoadData", label);
    return to_capsule(std::move(library));
  });
}

PyObject* load_function(PyObject*, PyObject* args) {
  return guarded([&] {
    auto function = std::make_unique<Function>();
    PyObject *library, *params;
    const char *symbol, *label;
    int supports_pdl;
    if (!PyArg_ParseTuple(args, "OssiIIpO", &library, &symbol, &label, &function->device,
                          &function->threads, &function->dynamic_shared, &supports_pdl, &params)) {
      throw PythonError{};
    }
    function->label = label;
    function->supports_pdl = supports_pdl;
    function->params = read_params(params, label);

    const Driver& cuda = driver();
    const RelaxedCaptureScope relaxed;
    CUdevice device;
    check(cuda.cuDeviceGet(&device, function->device), "cuDeviceGet");
    check(cuda.cuDevicePrimaryCtxRetain(&function->context, device), "cuDevicePrimaryCtxRetain");
    const ContextScope scope(function->context);
    CUkernel kernel;
    check(cuda.cuLibraryGetKernel(&kernel, from_capsule<Library>(library).handle, symbol),
          "cuLibraryGetKernel", label);
    check(cuda.cuKernelGetFunction(&function->handle, kernel), "cuKernelGetFunction", label);
    allow_shared_memory(*function);
    return to_capsule(std::move(function));
  });
}

}  // namespace sglang::launcher

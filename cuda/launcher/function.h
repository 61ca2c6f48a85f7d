// A variant, loaded on one device.
#pragma once

#include <string>
#include <vector>

#include "driver.h"

namespace sglang::launcher {

constexpr size_t kMaxParams = MAX_PARAMS;

struct Library {
  static constexpr char kCapsuleName[] = "sgl_prebuilt.library";
  CUlibrary handle;
};

struct Param {
  enum Kind : char { kPointer = 'p', kSigned = 'i', kUnsigned = 'u', kFloat = 'f', kHidden = 'h' };
  std::string name;
  Kind kind;
  int bits;
  int64_t divisor;
  Ref dtype;  // of a pointer; None accepts any
};

struct Function {
  static constexpr char kCapsuleName[] = "sgl_prebuilt.function";
  std::string label;
  CUcontext context;
  CUfunction handle;
  int device;
  unsigned threads;
  unsigned dynamic_shared;
  bool supports_pdl;
  std::vector<Param> params;
};

PyObject* load_library(PyObject* module, PyObject* args);
PyObject* load_function(PyObject* module, PyObject* args);

}  // namespace sglang::launcher

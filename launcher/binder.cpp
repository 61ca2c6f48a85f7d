#include "binder.h"

#include <cmath>
#include <cstring>

namespace sglang::launcher {
namespace {

template <typename To, typename From>
To bits_of(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

// The host is little-endian, so a narrow value is the start of its 64-bit word.
void store(const Param& param, uint64_t word, std::byte* params) {
  std::byte* out = params + param.offset;
  if (param.bits == 64) {
    std::memcpy(out, &word, 8);  // constant sizes, so that the usual ones are single moves
  } else if (param.bits == 32) {
    std::memcpy(out, &word, 4);
  } else {
    std::memcpy(out, &word, param.size());
  }
}

bool fits(const Param& param, int64_t value) {
  if (param.kind == Param::kUnsigned)
    return value >= 0 && (param.bits == 64 || !(value >> param.bits));
  const int64_t high = value >> (param.bits - 1);
  return high == 0 || high == -1;
}

uint64_t encode_int(const char* label, const Param& param, PyObject* argument) {
  int overflow;
  uint64_t value = PyLong_AsLongLongAndOverflow(argument, &overflow);
  if (value == UINT64_MAX && PyErr_Occurred()) throw PythonError{};
  bool fitting = !overflow && fits(param, value);
  if (overflow > 0 && param.kind == Param::kUnsigned && param.bits == 64) {
    value = PyLong_AsUnsignedLongLong(own(PyNumber_Index(argument)).get());
    fitting = !PyErr_Occurred();
    PyErr_Clear();
  }
  if (!fitting) {
    fail(PyExc_ValueError, "%s: %U = %S does not fit in %d %sbits", label, param.name.get(),
         argument, param.bits, param.kind == Param::kUnsigned ? "unsigned " : "");
  }
  if (value & (param.divisor - 1)) {  // a power of two, so the sign does not matter
    fail(PyExc_ValueError, "%s: %U = %S is not a multiple of %lld", label, param.name.get(),
         argument, static_cast<long long>(param.divisor));
  }
  return value;
}

// Rounds to nearest, and raises OverflowError past 65504. The stable ABI has no PyFloat_Pack2.
uint64_t encode_half(double value) {
  static PyObject* const pack =
      PyObject_GetAttrString(checked(PyImport_ImportModule("struct")), "pack");
  const Ref packed = own(PyObject_CallFunction(checked(pack), "sd", "<e", value));
  uint16_t bits;
  std::memcpy(&bits, PyBytes_AsString(packed.get()), sizeof bits);
  return bits;
}

uint64_t encode_float(const char* label, const Param& param, PyObject* argument,
                      bool may_overflow) {
  const double value = PyFloat_AsDouble(argument);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  if (param.bits == 64) return bits_of<uint64_t>(value);
  if (!may_overflow && std::isinf(static_cast<float>(value)) && !std::isinf(value)) {
    fail(PyExc_ValueError, "%s: %U = %S does not fit in float32", label, param.name.get(),
         argument);
  }
  const auto single = bits_of<uint32_t>(static_cast<float>(value));
  if (param.kind == Param::kBfloat) return single >> 16;  // truncated, as by Triton's JIT
  return param.bits == 16 ? encode_half(value) : single;
}

}  // namespace

void Relocation::apply(const LoadedVariant& variant, uint64_t address, std::byte* params) const {
  if (address & (param->divisor - 1)) {
    fail(PyExc_ValueError, "%s: %U is not aligned to %lld bytes", variant.label.c_str(),
         param->name.get(), static_cast<long long>(param->divisor));
  }
  if (map) {
    map->encode(address, params + param->offset, variant.label.c_str());
  } else {
    store(*param, address, params);
  }
}

void bind(const LoadedVariant& variant, Arguments& arguments, std::byte* params) {
  const char* label = variant.label.c_str();
  for (const Param& param : variant.params) {
    PyObject* value = param.supplied_by_caller() ? arguments.next(param) : nullptr;
    switch (param.kind) {
      case Param::kPointer:
        if (value == Py_None) {
          store(param, 0, params);
        } else {
          arguments.relocate({&param, std::nullopt}, value);
        }
        break;
      case Param::kTensorMap:
        arguments.relocate({&param, TensorMap(value)}, TensorMap::base_of(value));
        break;
      case Param::kSigned:
      case Param::kUnsigned:
        store(param, encode_int(label, param, value), params);
        break;
      case Param::kFloat:
      case Param::kBfloat:
        store(param, encode_float(label, param, value, arguments.floats_may_overflow()), params);
        break;
      case Param::kScratch:
        arguments.relocate_to_scratch({&param, std::nullopt});
        break;
      case Param::kNull:
        store(param, 0, params);
        break;
    }
  }
}

}  // namespace sglang::launcher

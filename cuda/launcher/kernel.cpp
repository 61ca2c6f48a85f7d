#include "kernel.h"

#include <cstring>

#include "launch.h"
#include "tensors.h"

namespace sglang::launcher {
namespace {

// Tells apart any two integers of which only one fits some type, has some divisor, or is 1.
int64_t integer_class(int64_t value) {
  const uint64_t magnitude = value < 0 ? ~value : value;
  int64_t width = 0;
  for (const int bits : {1, 7, 8, 15, 16, 31, 32}) width += magnitude >> bits != 0;
  return width << 8 | (value < 0) << 7 | (value == 1) << 6 | __builtin_ctzll(value | 16);
}

class Key {
 public:
  // False if the value is of no class, so that the call's variant must be chosen afresh.
  bool add(PyObject* value, bool constant) {
    if (value == Py_None) return add_word('n', 0);
    if (PyBool_Check(value)) return add_word('b', constant && value == Py_True);
    if (PyLong_CheckExact(value)) {
      int overflow;
      const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
      return !overflow && add_word('i', constant ? number : integer_class(number));
    }
    if (PyFloat_Check(value)) {
      const double number = PyFloat_AsDouble(value);
      int64_t bits;
      std::memcpy(&bits, &number, sizeof bits);
      return add_word('f', constant ? bits : overflows_float32(number));
    }
    TensorView view;
    if (read_any_cuda_tensor(value, view)) {
      has_tensor_ = true;
      return add_word('t',
                      view.device << 32 | view.dtype << 8 | __builtin_ctzll(view.address | 16));
    }
    if (!constant) return false;
    objects_.push_back(value);
    return add_word('o', reinterpret_cast<intptr_t>(Py_TYPE(value)));
  }

  // Without a tensor the device is the current one, which is no part of the key.
  Ref finish() const {
    if (!has_tensor_) return share(Py_None);
    Ref words = own(PyBytes_FromStringAndSize(words_, size_));
    if (objects_.empty()) return words;
    Ref key = own(PyTuple_New(objects_.size() + 1));
    PyTuple_SetItem(key.get(), 0, words.release());
    for (size_t i = 0; i < objects_.size(); ++i) {
      PyTuple_SetItem(key.get(), i + 1, Py_NewRef(objects_[i]));
    }
    return key;
  }

 private:
  bool add_word(char tag, int64_t word) {
    if (size_ == sizeof words_) return false;
    words_[size_] = tag;
    std::memcpy(words_ + size_ + 1, &word, sizeof word);
    size_ += kEntrySize;
    return true;
  }

  static constexpr size_t kEntrySize = 1 + sizeof(int64_t);
  char words_[2 * kMaxParams * kEntrySize];
  size_t size_ = 0;
  std::vector<PyObject*> objects_;
  bool has_tensor_ = false;
};

// `lead` becomes the first tensor on the function's device, whose type says how to find the stream.
uint64_t address_of(PyObject* value, TensorView& lead) {
  TensorView view;
  if (read_any_cuda_tensor(value, view)) {
    if (!lead.table && view.device == lead.device) lead.table = view.table;
    return view.address;
  }
  if (value == Py_None) return 0;
  if (PyLong_Check(value)) return to_int(value);
  return to_int(own(PyObject_CallMethod(value, "data_ptr", nullptr)).get());
}

}  // namespace

PyObject* classify(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return guarded([&] {
    if (count != 2) fail(PyExc_TypeError, "%s", "classify takes 2 arguments");
    Key key;
    for (Py_ssize_t i = 0; i < tuple_size(arguments[0]); ++i) {
      if (!key.add(item(arguments[0], i), item(arguments[1], i) == Py_True)) return share(Py_None);
    }
    return key.finish();
  });
}

PyObject* launch(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return guarded([&] {
    if (count != 4) fail(PyExc_TypeError, "%s", "launch takes 4 arguments");
    const Function& function = from_capsule<Function>(arguments[0]);
    const Grid grid = read_grid(function, arguments[1]);
    TensorView lead;
    lead.table = nullptr;
    lead.device = function.device;

    uint64_t slots[kMaxParams];
    Py_ssize_t next = 0;
    for (size_t i = 0; i < function.params.size(); ++i) {
      const Param& param = function.params[i];
      slots[i] = 0;
      if (param.kind == Param::kHidden) continue;
      PyObject* value = item(arguments[2], to_int(item(arguments[3], next++)));
      if (param.kind == Param::kPointer) {
        require_aligned(function, param, slots[i] = address_of(value, lead));
      } else if (param.kind == Param::kFloat) {
        slots[i] = encode_float(param, to_double(value));
      } else {
        slots[i] = encode_int(function, param, value);
      }
    }
    if (!grid.empty()) {
      const CUstream stream = current_stream(lead);
      const ContextScope scope(function.context);
      submit(function, grid, function.supports_pdl, stream, slots);
    }
    return share(Py_None);
  });
}

}  // namespace sglang::launcher

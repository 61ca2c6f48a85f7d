#include "classify.h"

#include <cmath>
#include <cstring>

#include "tensors.h"
#include "variant.h"

namespace sglang::launcher {
namespace {

// Integers of one class fit the same types, have the same alignment up to 16, and are all 1 or not.
int64_t integer_class(int64_t value) {
  const uint64_t magnitude = value < 0 ? ~value : value;
  int64_t width = 0;
  for (const int bits : {1, 7, 8, 15, 16, 31, 32}) width += magnitude >> bits != 0;
  return width << 8 | (value < 0) << 7 | (value == 1) << 6 | __builtin_ctzll(value | 16);
}

// Numbers of one class are within the ranges of the same types among fp16, bf16 and fp32.
int64_t float_class(double value) {
  int64_t width = 0;
  for (const double largest : {65504.0, 0x1.fep127, 0x1.fffffep127})
    width += std::abs(value) > largest;
  return std::isinf(value) ? 0 : width;
}

class Key {
 public:
  explicit Key(PyObject* unwrap) : unwrap_(unwrap) {}

  // False if the value cannot be part of a key. The call's variant is then not cached.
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
      return add_word('f', constant ? bits : float_class(number));
    }
    TensorView view;
    if (read_any_cuda_tensor(value, view)) {
      has_tensor_ = true;
      return add_word('t',
                      view.device << 32 | view.dtype << 8 | __builtin_ctzll(view.address | 16));
    }
    const auto type = reinterpret_cast<intptr_t>(Py_TYPE(value));
    const bool is_map = type == reinterpret_cast<intptr_t>(hooks.tensor_map_type);
    if (PyTuple_Check(value) && !is_map) {
      bool known = add_word('(', type) && add_word('#', tuple_size(value));
      for (Py_ssize_t i = 0; known && i < tuple_size(value); ++i)
        known = add(item(value, i), constant);
      return known;
    }
    if (constant && PyDict_CheckExact(value)) {  // as extern_libs is, which cannot be hashed
      const Ref pairs = own(PyList_AsTuple(own(PyDict_Items(value)).get()));
      return add_word('{', 0) && add(pairs.get(), true);
    }
    if ((constant && !is_map) || PyUnicode_Check(value)) {
      objects_.push_back(share(value));
      return add_word('o', type);
    }
    const Ref parts = own(PyObject_CallFunctionObjArgs(unwrap_, value, nullptr));
    if (parts.get() == Py_None) return false;
    objects_.push_back(share(item(parts.get(), 1)));
    return add_word('w', type) && add(item(parts.get(), 0), false);
  }

  // Without a tensor the device is the current one, which is no part of the key.
  Ref finish() const {
    if (!has_tensor_) return share(Py_None);
    Ref words = own(PyBytes_FromStringAndSize(words_, size_));
    if (objects_.empty()) return words;
    Ref key = own(PyTuple_New(objects_.size() + 1));
    PyTuple_SetItem(key.get(), 0, words.release());
    for (size_t i = 0; i < objects_.size(); ++i) {
      PyTuple_SetItem(key.get(), i + 1, Py_NewRef(objects_[i].get()));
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
  std::vector<Ref> objects_;
  PyObject* unwrap_;
  bool has_tensor_ = false;
};

}  // namespace

PyObject* classify(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return guarded([&] {
    if (count != 3) fail(PyExc_TypeError, "%s", "classify takes 3 arguments");
    Key key(arguments[2]);
    for (Py_ssize_t i = 0; i < tuple_size(arguments[0]); ++i) {
      if (!key.add(item(arguments[0], i), item(arguments[1], i) == Py_True)) return share(Py_None);
    }
    return key.finish();
  });
}

}  // namespace sglang::launcher

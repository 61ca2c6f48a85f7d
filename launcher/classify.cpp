#include "classify.h"

#include <cmath>
#include <cstring>

#include "tensor_map.h"
#include "tensors.h"
#include "variant.h"

namespace sglang::launcher {
namespace {

// Tells apart any two integers of which only one fits some type, has some divisor, or is 1.
int64_t integer_class(int64_t value) {
  const uint64_t magnitude = value < 0 ? ~value : value;
  int64_t width = 0;
  for (const int bits : {1, 7, 8, 15, 16, 31, 32}) width += magnitude >> bits != 0;
  return width << 8 | (value < 0) << 7 | (value == 1) << 6 | __builtin_ctzll(value | 16);
}

// Tells apart any two numbers of which only one is within the range of fp16, bf16 or fp32.
int64_t float_class(double value) {
  int64_t width = 0;
  for (const double largest : {65504.0, 0x1.fep127, 0x1.fffffep127})
    width += std::abs(value) > largest;
  return std::isinf(value) ? 0 : width;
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
      return add_word('f', constant ? bits : float_class(number));
    }
    TensorView view;
    if (read_any_cuda_tensor(value, view)) {
      has_tensor_ = true;
      return add_word('t',
                      view.device << 32 | view.dtype << 8 | __builtin_ctzll(view.address | 16));
    }
    if (Py_TYPE(value) == reinterpret_cast<PyTypeObject*>(hooks.tensor_map_type)) {
      return add_word('m', 0) && add(TensorMap::base_of(value), false);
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

}  // namespace sglang::launcher

#include "tensors.h"

#include <algorithm>
#include <vector>

namespace sglang::launcher {

TorchHooks hooks;

namespace {

struct TensorType {
  PyTypeObject* type;
  const dlpack::ExchangeTable* table;
};
std::vector<TensorType> tensor_types;

const dlpack::ExchangeTable* usable_table(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, dlpack::kTableCapsule)) return nullptr;
  const void* pointer = PyCapsule_GetPointer(capsule, dlpack::kTableCapsule);
  auto table = static_cast<const dlpack::ExchangeTable*>(pointer);
  while (table && table->major != dlpack::kMajorVersion) table = table->older;
  return table && table->view && table->current_stream ? table : nullptr;
}

bool read_through_table(PyObject* object, TensorView& view) {
  dlpack::Tensor tensor;
  if (view.table->view(object, &tensor) != 0) throw PythonError{};
  if (tensor.device_type != dlpack::kCuda || tensor.ndim > kMaxDims) return false;
  view.address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  view.device = tensor.device_id;
  view.dtype = tensor.type_code * 256 + tensor.type_bits;
  view.ndim = tensor.ndim;
  for (int64_t dim = view.ndim - 1, dense = 1; dim >= 0; dense *= view.shape[dim--]) {
    view.shape[dim] = tensor.shape[dim];
    view.strides[dim] = tensor.strides ? tensor.strides[dim] : dense;
  }
  return tensor.type_lanes == 1;
}

bool read_through_attributes(PyObject* object, TensorView& view) {
  static PyObject* const is_cuda = PyUnicode_InternFromString("is_cuda");
  static PyObject* const dtype = PyUnicode_InternFromString("dtype");
  static PyObject* const shape = PyUnicode_InternFromString("shape");
  static PyObject* const stride = PyUnicode_InternFromString("stride");
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  static PyObject* const get_device = PyUnicode_InternFromString("get_device");
  auto get = [&](PyObject* name) { return own(PyObject_GetAttr(object, name)); };
  auto call = [&](PyObject* name) {
    return own(PyObject_CallMethodObjArgs(object, name, nullptr));
  };

  if (get(is_cuda).get() != Py_True) return false;
  PyObject* code = PyDict_GetItem(hooks.code_by_dtype, get(dtype).get());
  const Ref sizes = get(shape);
  const Ref strides = call(stride);
  view.ndim = tuple_size(sizes.get());
  if (!code || view.ndim > kMaxDims) return false;
  view.address = to_int(call(data_ptr).get());
  view.device = to_int(call(get_device).get());
  view.dtype = to_int(code);
  for (int dim = 0; dim < view.ndim; ++dim) {
    view.shape[dim] = to_int(item(sizes.get(), dim));
    view.strides[dim] = to_int(item(strides.get(), dim));
  }
  return true;
}

bool read_as(const TensorType& type, PyObject* object, TensorView& view) {
  view.table = type.table;
  try {
    if (!(view.table ? read_through_table : read_through_attributes)(object, view)) return false;
  } catch (const PythonError&) {
    // A meta or sparse tensor, say. The Python side explains it better.
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw;
    PyErr_Clear();
    return false;
  }
  // The stride of a dimension of size 0 or 1 is arbitrary, so normalise it.
  for (int dim = 0; dim < view.ndim; ++dim) {
    if (view.shape[dim] <= 1) view.strides[dim] = dim == view.ndim - 1;
  }
  return true;
}

Ref int_tuple(const int64_t* values, int64_t count) {
  Ref tuple = own(PyTuple_New(count));
  for (int i = 0; i < count; ++i) {
    PyTuple_SetItem(tuple.get(), i, checked(PyLong_FromLongLong(values[i])));
  }
  return tuple;
}

}  // namespace

bool register_tensor_type(PyObject* type, PyObject* table_capsule) {
  const TensorType entry{reinterpret_cast<PyTypeObject*>(Py_NewRef(type)),
                         usable_table(table_capsule)};
  const auto known = std::find_if(tensor_types.begin(), tensor_types.end(),
                                  [&](const TensorType& old) { return old.type == entry.type; });
  if (known == tensor_types.end()) {
    tensor_types.push_back(entry);
  } else {
    *known = entry;
  }
  return entry.table != nullptr;
}

bool read_cuda_tensor(PyObject* object, TensorView& view) {
  const auto known = std::find_if(tensor_types.begin(), tensor_types.end(),
                                  [&](const TensorType& t) { return t.type == Py_TYPE(object); });
  return known != tensor_types.end() && read_as(*known, object, view);
}

bool read_any_cuda_tensor(PyObject* object, TensorView& view) {
  if (!read_cuda_tensor(object, view)) {
    const auto base = std::find_if(tensor_types.rbegin(), tensor_types.rend(), [&](const auto& t) {
      return PyType_IsSubtype(Py_TYPE(object), t.type);
    });
    if (base == tensor_types.rend() || !read_as(*base, object, view)) return false;
  }
  // data_ptr() of an empty tensor is null, and Triton specialises on that.
  if (std::count(view.shape, view.shape + view.ndim, 0)) view.address = 0;
  return true;
}

CUstream current_stream(const TensorView& view) {
  void* stream = nullptr;
  if (!view.table) {
    const Ref handle = own(PyObject_CallFunction(hooks.current_stream, "L", view.device));
    stream = reinterpret_cast<void*>(to_int(handle.get()));
  } else if (view.table->current_stream(dlpack::kCuda, view.device, &stream) != 0) {
    throw PythonError{};
  }
  return static_cast<CUstream>(stream);
}

Scratch::Scratch(PyObject* like, int64_t device, int64_t bytes) {
  if (bytes == 0) return;
  tensor_ = own(PyObject_CallFunction(hooks.allocate, "OLL", like, device, bytes));
  TensorView view;
  if (!read_any_cuda_tensor(tensor_.get(), view)) {
    fail(PyExc_RuntimeError, "%s", "scratch memory was not allocated as a CUDA tensor");
  }
  address_ = view.address;
}

Ref make_layout(const TensorView& view, int position) {
  PyObject* dtype = PyDict_GetItem(hooks.dtype_by_code, own(PyLong_FromLong(view.dtype)).get());
  if (!dtype) return nullptr;
  uint64_t offsets = view.address | 16;
  const bool by_columns = view.ndim == 2 && view.strides[0] == 1 && view.strides[1] > 1;
  for (int dim = 0; dim + 1 < view.ndim; ++dim)
    offsets |= view.strides[dim + by_columns] * (view.dtype % 256 / 8);
  const long alignment = offsets & -offsets;

  const Ref shape = int_tuple(view.shape, view.ndim);
  const Ref strides = int_tuple(view.strides, view.ndim);
  const Ref fields =
      own(Py_BuildValue("((iOOOli))", position, dtype, shape.get(), strides.get(), alignment, 0));
  // tuple.__new__ directly: a named tuple's own is Python code, and this runs at every miss.
  static const auto new_tuple = reinterpret_cast<newfunc>(PyType_GetSlot(&PyTuple_Type, Py_tp_new));
  return own(new_tuple(reinterpret_cast<PyTypeObject*>(hooks.layout_type), fields.get(), nullptr));
}

}  // namespace sglang::launcher

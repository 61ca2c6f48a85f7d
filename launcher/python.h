// Owned references and error propagation for the stable Python ABI.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstdint>
#include <memory>
#include <new>

namespace sglang::launcher {

// Thrown once a Python exception has been set.
struct PythonError {};

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Ref = std::unique_ptr<PyObject, Decref>;

inline PyObject* checked(PyObject* result) {
  if (!result) throw PythonError{};
  return result;
}

inline Ref own(PyObject* result) { return Ref(checked(result)); }

inline Ref share(PyObject* borrowed) { return Ref(Py_NewRef(checked(borrowed))); }

template <typename... Args>
[[noreturn]] void fail(PyObject* type, const char* format, Args... args) {
  PyErr_Format(type, format, args...);
  throw PythonError{};
}

inline int64_t to_int(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

inline Py_ssize_t tuple_size(PyObject* tuple) {
  const Py_ssize_t size = PyTuple_Size(tuple);
  if (size < 0) throw PythonError{};
  return size;
}

inline PyObject* item(PyObject* tuple, Py_ssize_t index) {
  return checked(PyTuple_GetItem(tuple, index));
}

// Runs the body of a function that Python calls, which no C++ exception may leave.
template <typename Body>
PyObject* guarded(Body body) noexcept {
  try {
    return body().release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

// A METH_FASTCALL function, as a method table wants it.
inline PyCFunction fastcall(PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

template <typename T>
Ref to_capsule(std::unique_ptr<T> value) {
  auto destroy = [](PyObject* capsule) {
    delete static_cast<T*>(PyCapsule_GetPointer(capsule, T::kCapsuleName));
  };
  Ref capsule = own(PyCapsule_New(value.get(), T::kCapsuleName, destroy));
  value.release();
  return capsule;
}

template <typename T>
T& from_capsule(PyObject* capsule) {
  void* pointer = PyCapsule_GetPointer(capsule, T::kCapsuleName);
  if (!pointer) throw PythonError{};
  return *static_cast<T*>(pointer);
}

}  // namespace sglang::launcher

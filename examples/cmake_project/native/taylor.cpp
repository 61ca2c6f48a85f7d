#include <Python.h>

#include <vector>

namespace {

// The first Taylor coefficients of exp, 1 / k!, as the bytes of float32 values.
PyObject* exp_coefficients(PyObject*, PyObject* argument) {
  const long terms = PyLong_AsLong(argument);
  if (terms < 1 || terms > 32) {
    return PyErr_Occurred() ? nullptr : PyErr_Format(PyExc_ValueError, "terms must be 1 to 32");
  }
  std::vector<float> values(terms, 1.0f);
  for (long k = 1; k < terms; ++k) values[k] = values[k - 1] / k;
  return PyByteArray_FromStringAndSize(reinterpret_cast<char*>(values.data()),
                                       terms * sizeof(float));
}

PyMethodDef methods[] = {{"exp_coefficients", exp_coefficients, METH_O, nullptr}, {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_taylor", nullptr, 0, methods};

}  // namespace

PyMODINIT_FUNC PyInit__taylor() { return PyModule_Create(&module); }

#include "dispatcher.h"

#include <cstring>
#include <string_view>
#include <unordered_map>

#include "plan.h"

namespace sglang::launcher {
namespace {

constexpr int kMaxArguments = MAX_ARGUMENTS;
constexpr size_t kMaxPlans = MAX_PLANS;  // for each op; a full cache starts afresh

// Everything about a call that its plan may depend on.
class Signature {
 public:
  void add(int64_t word) { words_[size_++] = word; }

  void add(const TensorView& view) {
    add(view.dtype << 16 | view.ndim << 8 | view.address % 16);
    for (int dim = 0; dim < view.ndim; ++dim) {
      add(view.shape[dim]);
      add(view.strides[dim]);
    }
  }

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_), size_ * sizeof *words_};
  }

 private:
  int64_t words_[kMaxArguments * (2 + 2 * kMaxDims) + 1];
  size_t size_ = 0;
};

// False unless `argument` has exactly the expected Python type. The Python path handles the rest.
bool add_scalar(Signature& signature, char kind, PyObject* argument) {
  if (kind == 'B' && PyBool_Check(argument)) {
    signature.add(argument == Py_True);
    return true;
  }
  if (kind == 'F' && PyFloat_CheckExact(argument)) {
    const double value = PyFloat_AsDouble(argument);
    int64_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    signature.add(bits);
    return true;
  }
  if (kind == 'I' && PyLong_CheckExact(argument)) {
    int overflow;
    signature.add(PyLong_AsLongLongAndOverflow(argument, &overflow));
    return !overflow;
  }
  return false;
}

class Dispatcher {
 public:
  static constexpr char kCapsuleName[] = "sgl_prebuilt.dispatcher";

  Dispatcher(std::string kinds, Ref planner)
      : kinds_(std::move(kinds)), planner_(std::move(planner)) {}

  // Does nothing and returns false, unless the arguments have the expected types and one GPU.
  bool call(PyObject* const* arguments, Py_ssize_t count) {
    if (static_cast<size_t>(count) != kinds_.size()) return false;
    TensorView tensors[kMaxArguments];
    Signature signature;
    int lead = -1;
    for (int i = 0; i < count; ++i) {
      tensors[i].ndim = -1;
      char kind = kinds_[i];
      if (kind >= 'a') {  // lower case: may be None
        signature.add(arguments[i] == Py_None);
        if (arguments[i] == Py_None) continue;
        kind -= 'a' - 'A';
      }
      if (kind != 'T') {
        if (!add_scalar(signature, kind, arguments[i])) return false;
        continue;
      }
      if (!read_cuda_tensor(arguments[i], tensors[i])) return false;
      if (lead < 0) lead = i;
      if (tensors[i].device != tensors[lead].device) return false;
      signature.add(tensors[i]);
    }
    if (lead < 0) return false;
    signature.add(tensors[lead].device);

    // A copy, since another thread may empty the cache while this one launches.
    const auto found = plans_.find(signature.bytes());
    const std::shared_ptr<const Cached> cached =
        found != plans_.end() ? found->second
                              : make_plan(signature, arguments, tensors, tensors[lead].device);
    if (!cached) return false;
    cached->plan.run(tensors, arguments[lead], tensors[lead]);
    return true;
  }

 private:
  struct Cached {
    std::string signature;
    Plan plan;
  };

  std::shared_ptr<const Cached> make_plan(const Signature& signature, PyObject* const* arguments,
                                          const TensorView* tensors, int device) {
    const int count = kinds_.size();
    const Ref described = own(PyTuple_New(count));
    for (int i = 0; i < count; ++i) {
      Ref argument = tensors[i].ndim < 0 ? share(arguments[i]) : make_layout(tensors[i], i);
      if (!argument) return nullptr;
      PyTuple_SetItem(described.get(), i, argument.release());
    }
    const Ref plan = own(PyObject_CallFunction(planner_.get(), "iO", device, described.get()));
    auto cached = std::make_shared<const Cached>(
        Cached{std::string(signature.bytes()), Plan(plan.get(), tensors, count, device)});
    if (plans_.size() >= kMaxPlans) plans_.clear();
    plans_.emplace(cached->signature, cached);
    return cached;
  }

  std::string kinds_;
  Ref planner_;
  std::unordered_map<std::string_view, std::shared_ptr<const Cached>> plans_;
};

PyObject* dispatch(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  return guarded([&] {
    return share(from_capsule<Dispatcher>(capsule).call(arguments, count) ? Py_True : Py_False);
  });
}

PyMethodDef dispatch_method = {"dispatch", fastcall(dispatch), METH_FASTCALL, nullptr};

}  // namespace

PyObject* make_dispatcher(PyObject*, PyObject* args) {
  return guarded([&] {
    const char* kinds;
    PyObject* planner;
    if (!PyArg_ParseTuple(args, "sO", &kinds, &planner)) throw PythonError{};
    if (std::strlen(kinds) > kMaxArguments) {
      fail(PyExc_ValueError, "an op takes at most %d arguments", kMaxArguments);
    }
    const Ref capsule = to_capsule(std::make_unique<Dispatcher>(kinds, share(planner)));
    return own(PyCFunction_NewEx(&dispatch_method, capsule.get(), nullptr));
  });
}

}  // namespace sglang::launcher

// Reads tensors, and the stream that is current for them, without linking to torch.
#pragma once

#include <cuda.h>

#include "dlpack.h"
#include "python.h"

namespace sglang::launcher {

constexpr int kMaxDims = MAX_DIMS;

// What runtime/tensors.py hands over once.
struct TorchHooks {
  PyObject* layout_type;
  PyObject* tensor_map_type;
  PyObject* code_by_dtype;  // DLPack's type code * 256 + bits
  PyObject* dtype_by_code;
  PyObject* allocate;        // (a tensor on the device or None, device, bytes) -> tensor
  PyObject* current_stream;  // (device) -> int, for the types that have no exchange table
};
extern TorchHooks hooks;

struct TensorView {
  const dlpack::ExchangeTable* table;
  uintptr_t address;
  int64_t device;
  int64_t dtype;
  int64_t ndim;
  int64_t shape[kMaxDims];
  int64_t strides[kMaxDims];
};

// Accepts objects of exactly this type. Without a usable table, their attributes are read.
// Returns whether the table will be used.
bool register_tensor_type(PyObject* type, PyObject* table_capsule);

// False, with no exception set, unless `object` is a CUDA tensor of a registered type.
bool read_cuda_tensor(PyObject* object, TensorView& view);

// The same, but subclasses too: a bare kernel, unlike an op, takes any tensor as its address.
bool read_any_cuda_tensor(PyObject* object, TensorView& view);

CUstream current_stream(const TensorView& view);

// Device memory for one call. torch's allocator is ordered by stream, so the block may be freed as
// soon as its launches are submitted.
class Scratch {
 public:
  Scratch(PyObject* like, int64_t device, int64_t bytes);
  uint64_t address() const { return address_; }

 private:
  Ref tensor_;
  uint64_t address_ = 0;
};

constexpr int64_t kScratchAlignment = 256;

// The fields of runtime.tensors.Layout that the launcher reads back.
enum LayoutField { kLayoutPosition = 0, kLayoutDtype = 1, kLayoutOffset = 5 };

// The Layout tuple that a launch plan sees in place of the argument; null for an unknown dtype.
Ref make_layout(const TensorView& view, int position);

}  // namespace sglang::launcher

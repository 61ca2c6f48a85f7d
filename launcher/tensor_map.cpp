#include "tensor_map.h"

#include <cstring>

namespace sglang::launcher {
namespace {

// Drivers up to CUDA 13.1 set a flag that is wrong for a tensor of under 128 KiB, and can make the
// GPU read past its end. CUTLASS and Triton both clear it.
constexpr int kLastFaultyDriver = 13010;
constexpr uint64_t kSmallTensorBytes = 128 * 1024;
constexpr uint64_t kLargeTensorFlag = uint64_t{1} << 21;

}  // namespace

TensorMap::TensorMap(PyObject* fields) {
  PyObject *shape = item(fields, 3), *strides = item(fields, 4), *box = item(fields, 5);
  rank_ = tuple_size(shape);
  if (rank_ < 1 || rank_ > kMaxRank) {
    fail(PyExc_ValueError, "a tensor map has 1 to %d dimensions, not %d", kMaxRank, rank_);
  }
  data_type_ = to_int(item(fields, 1));
  const int64_t element_bytes = to_int(item(fields, 2));
  for (int dim = 0; dim < rank_; ++dim) {
    sizes_[rank_ - 1 - dim] = to_int(item(shape, dim));
    strides_[rank_ - 1 - dim] = to_int(item(strides, dim)) * element_bytes;
    box_[rank_ - 1 - dim] = to_int(item(box, dim));
  }
  swizzle_ = to_int(item(fields, 6));
  fill_with_nan_ = item(fields, 7) == Py_True;
}

void TensorMap::encode(uint64_t address, std::byte* out, const char* label) const {
  constexpr cuuint32_t kEveryElement[kMaxRank] = {1, 1, 1, 1, 1};
  CUtensorMap map;  // aligned as the driver needs it, which `out` may not be
  check(driver().cuTensorMapEncodeTiled(
            &map, static_cast<CUtensorMapDataType>(data_type_), rank_,
            reinterpret_cast<void*>(address), sizes_, strides_ + 1, box_, kEveryElement,
            CU_TENSOR_MAP_INTERLEAVE_NONE, static_cast<CUtensorMapSwizzle>(swizzle_),
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            fill_with_nan_ ? CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA
                           : CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "cuTensorMapEncodeTiled", label);

  static const bool faulty = driver_version() <= kLastFaultyDriver;
  uint64_t span = 1;
  for (int dim = 0; dim < rank_; ++dim) span += (sizes_[dim] - 1) * strides_[dim];
  if (faulty && span < kSmallTensorBytes) map.opaque[1] &= ~kLargeTensorFlag;
  std::memcpy(out, &map, sizeof map);
}

}  // namespace sglang::launcher

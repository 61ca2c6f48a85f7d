// A TMA tensor map, less its address, so that a plan can keep one and fill it in at each call.
#pragma once

#include <cstddef>

#include "driver.h"

namespace sglang::launcher {

class TensorMap {
 public:
  // `fields` is a runtime.tensor_map.TensorMapFields.
  explicit TensorMap(PyObject* fields);

  static PyObject* base_of(PyObject* fields) { return item(fields, 0); }

  // Writes the map's 128 bytes. A context must be current.
  void encode(uint64_t address, std::byte* out, const char* label) const;

 private:
  static constexpr int kMaxRank = 5;

  // As the driver wants them: the innermost dimension first, and strides in bytes.
  cuuint64_t sizes_[kMaxRank], strides_[kMaxRank];
  cuuint32_t box_[kMaxRank];
  int rank_, data_type_, swizzle_, fill_with_nan_;
};

}  // namespace sglang::launcher

// The part of DLPack's ABI (major version 1) that the launcher uses. Declared here because the
// build has no torch, and so no dlpack.h that is known to have the exchange table.
#pragma once

#include <cstdint>

namespace sglang::launcher::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCuda = 2;
constexpr char kTableCapsule[] = "dlpack_exchange_api";

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  uint8_t type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct ExchangeTable {
  uint32_t major;
  uint32_t minor;
  const ExchangeTable* older;
  void* owning_conversions[3];
  // Both return 0, or set a Python exception. A producer may leave `view` null.
  int (*view)(void* object, Tensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

}  // namespace sglang::launcher::dlpack

// Turns a launch's Python arguments into the bytes of its parameters, for ops and kernel[grid]
// alike.
#pragma once

#include <cstddef>
#include <optional>

#include "tensor_map.h"
#include "variant.h"

namespace sglang::launcher {

// A parameter that holds an address: a plain pointer, or a tensor map.
struct Relocation {
  const Param* param;
  std::optional<TensorMap> map;

  // Checks the address's alignment, and writes it into `params`.
  void apply(const LoadedVariant& variant, uint64_t address, std::byte* params) const;
};

// The source of a launch's arguments. kernel[grid] has the tensors, and writes their addresses at
// once. A plan knows only their layouts, so it notes where each call must write the addresses.
class Arguments {
 public:
  // The argument for each parameter that the caller supplies, in order.
  virtual PyObject* next(const Param& param) = 0;
  virtual void relocate(const Relocation& relocation, PyObject* tensor) = 0;
  virtual void relocate_to_scratch(const Relocation& relocation) = 0;

  // Triton's JIT passes a number that is too large for fp32 as infinity. An op refuses it.
  virtual bool floats_may_overflow() const = 0;

 protected:
  ~Arguments() = default;
};

// Fills `params`, which has `variant.param_bytes` bytes. Raises if a value breaks a promise that
// the variant was compiled with.
void bind(const LoadedVariant& variant, Arguments& arguments, std::byte* params);

}  // namespace sglang::launcher

// The launches that one call signature needs, with everything but the addresses filled in.
#pragma once

#include <vector>

#include "binder.h"
#include "launch.h"
#include "tensors.h"

namespace sglang::launcher {

class Plan {
 public:
  // `plan` is (launches, bytes of scratch memory), and a launch is (variant, grid, arguments by
  // name, pdl). Each argument is checked against its parameter here, once.
  Plan(PyObject* plan, const TensorView* tensors, int count, int device);

  // `lead` is a tensor of the call, for its stream and to allocate scratch memory beside.
  void run(const TensorView* tensors, PyObject* lead, const TensorView& lead_view) const;

 private:
  // A place in one of the call's tensors or, without one, in the scratch memory.
  struct Place {
    std::optional<int> tensor;
    int64_t offset;
  };

  struct Launch {
    Ref owner;
    const LoadedVariant* variant;
    Grid grid;
    bool pdl;
    std::vector<std::byte> params;
    std::vector<std::pair<Relocation, Place>> relocations;
  };

  class NamedArguments;

  std::vector<Launch> launches_;
  int64_t scratch_bytes_;
};

}  // namespace sglang::launcher

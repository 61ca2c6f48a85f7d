// The launches that one call signature needs, with everything but the addresses filled in.
#pragma once

#include <vector>

#include "launch.h"
#include "tensors.h"

namespace sglang::launcher {

class Plan {
 public:
  // `launches` is a tuple of (function, grid, arguments, pdl). Each argument is checked against
  // its parameter here, once, so that run() checks nothing.
  Plan(PyObject* launches, const TensorView* tensors, int count, int device);

  // `lead` is a tensor of the call, for its stream and to allocate scratch memory beside.
  void run(const TensorView* tensors, PyObject* lead, const TensorView& lead_view) const;

 private:
  static constexpr int kScratch = -1;

  // A parameter to which run() adds the address of a tensor, or of the scratch memory.
  struct Relocation {
    size_t param;
    int tensor;
  };

  struct Launch {
    Ref owner;
    const Function* function;
    Grid grid;
    bool pdl;
    std::vector<uint64_t> values;
    std::vector<Relocation> relocations;
  };

  void bind_pointer(Launch& launch, const Param& param, PyObject* argument,
                    const TensorView* tensors, int count);

  std::vector<Launch> launches_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace sglang::launcher

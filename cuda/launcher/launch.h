// One launch: its arguments as the driver wants them, and the call itself.
#pragma once

#include "function.h"

namespace sglang::launcher {

struct Grid {
  unsigned blocks[3] = {1, 1, 1};
  bool empty() const { return !(blocks[0] && blocks[1] && blocks[2]); }
};

Grid read_grid(const Function& function, PyObject* sizes);

// A value's slot is little-endian, so a narrow value is the start of it.
uint64_t encode_int(const Function& function, const Param& param, PyObject* argument);
uint64_t encode_float(const Param& param, double value);

double to_double(PyObject* argument);
bool overflows_float32(double value);
void require_aligned(const Function& function, const Param& param, uint64_t address);

// `values` has a slot for each parameter. The function's context must be current.
void submit(const Function& function, const Grid& grid, bool pdl, CUstream stream,
            uint64_t* values);

}  // namespace sglang::launcher

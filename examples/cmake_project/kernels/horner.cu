#include <cstdint>

namespace series {

template <int BLOCK>
__global__ void __launch_bounds__(BLOCK)
    horner(float* out, const float* x, int64_t count, const float* coefficients, int terms) {
  const int64_t at = static_cast<int64_t>(blockIdx.x) * BLOCK + threadIdx.x;
  if (at >= count) return;
  float sum = 0;
  for (int k = terms - 1; k >= 0; --k) sum = sum * x[at] + coefficients[k];
  out[at] = sum;
}

}  // namespace series

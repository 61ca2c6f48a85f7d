// Adds up each token's expert outputs, in order and in fp32: out = residual + scale * sum.
#pragma once

#include "../common/common.cuh"

namespace sglang {

template <typename T, int kVec, int kThreads>
__global__ void __launch_bounds__(kThreads)
    moe_sum(T* out, const T* input, const T* residual, int64_t out_stride, int64_t residual_stride,
            int64_t token_stride, int64_t slot_stride, int top_k, int width, float scale) {
  const int64_t token = blockIdx.x;
  const int column = (block_in_y_and_z() * kThreads + threadIdx.x) * kVec;
  input += token * token_stride + column;

  await_predecessor();
  if (column >= width) return;
  Vec<T, kVec> old{};
  if (residual) old = load<kVec>(residual + token * residual_stride + column);
  float sums[kVec] = {};
#pragma unroll 8
  for (int slot = 0; slot < top_k; ++slot) {
    const auto values = load<kVec>(input + slot * slot_stride);
#pragma unroll
    for (int i = 0; i < kVec; ++i) sums[i] += values[i];
  }
  store(out + token * out_stride + column,
        Vec<T, kVec>::from([&](int i) { return old[i] + scale * sums[i]; }));
}

}  // namespace sglang

// Writes prefill attention's result straight from registers, so that no stage waits for it.
#pragma once

#include "../common/tensor_core.cuh"
#include "attention_merge.cuh"

namespace sglang {

// `total` is a wgmma result, and `row` one of the thread's two. Whole warps make each call.
template <typename T>
struct PrefillOutput {
  T* out;
  int64_t token_stride, head_stride;
  Parts parts;

  template <int kSize>
  __device__ __forceinline__ void write_whole(bool wanted, int token, int head,
                                              const float (&total)[kSize], int row,
                                              float inverse) const {
    const int column = threadIdx.x % 4 * 8;
    T* to = out + token * token_stride + head * head_stride + column;
#pragma unroll
    for (int i = 0; i < kSize; i += 16) {
      const auto rounded =
          Vec<T, 8>::from([&](int j) { return total[i + j / 2 * 4 + 2 * row + j % 2] * inverse; });
      const uint4 adjacent = transpose_in_quad(
          {rounded.pairs[0], rounded.pairs[1], rounded.pairs[2], rounded.pairs[3]});
      if (wanted && 2 * i + column < parts.head_dim) {
        __stcg(reinterpret_cast<uint4*>(to + 2 * i), adjacent);
      }
    }
  }

  template <int kSize>
  __device__ __forceinline__ void write_part(bool wanted, int part, int head,
                                             const float (&total)[kSize], int row, float inverse,
                                             float log_mass) const {
    float* to = parts.sums_of(part, head) + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      if (wanted && 2 * i < parts.head_dim) {
        *reinterpret_cast<float2*>(to + 2 * i) = {total[i + 2 * row] * inverse,
                                                  total[i + 2 * row + 1] * inverse};
      }
    }
    if (wanted && threadIdx.x % 4 == 0) parts.log_mass_of(part, head) = log_mass;
  }
};

}  // namespace sglang

// Copies each pair's row of the input to the pair's slot, so that TMA can load a block of them.
#pragma once

#include "../common/common.cuh"

namespace sglang {

// A warp takes a slot, and skips it if it is padding. Only bits are moved, so the stride and the
// width count vectors of 16 bytes. The rows' scales may be null.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    moe_sort_rows(void* out, float* out_scales, const void* input, const float* input_scales,
                  const int* sorted_ids, const int* total, int64_t input_stride, int width,
                  int slots, int pairs, int pairs_per_row) {
  const int64_t slot = blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp;
  await_predecessor();
  if (slot >= slots) return;
  const int pair = sorted_ids[slot], row = pair / pairs_per_row;
  if (slot >= *total || pair < 0 || pair >= pairs) return;
  const uint4* from = static_cast<const uint4*>(input) + row * input_stride;
  uint4* to = static_cast<uint4*>(out) + slot * width;
  constexpr int kBatch = 4;
  for (int first = threadIdx.x % kWarp; first < width; first += kBatch * kWarp) {
    uint4 values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = from[min(first + i * kWarp, width - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarp < width) to[first + i * kWarp] = values[i];
    }
  }
  if (input_scales && threadIdx.x % kWarp == 0) out_scales[slot] = input_scales[row];
}

}  // namespace sglang

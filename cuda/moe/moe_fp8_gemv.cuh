// The grouped product of an MoE layer for blocks of 16 pairs, with FP8 weights.
//
// With so few pairs, the time goes to reading the weights. So each warp streams 16 rows of them
// straight into tensor-core fragments, with no shared memory and nothing to wait for but its loads.
#pragma once

#include "../common/fp8.cuh"
#include "../common/tensor_core.cuh"

namespace sglang {

template <typename T, int kTilePairs, int kTileColumns, int kThreads, int kResidentBlocks>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    moe_fp8_gemv(T* out, const T* input, const Fp8* weights, const int* sorted_ids,
                 const int* expert_ids, const int* total, int64_t out_stride, int64_t input_stride,
                 int64_t expert_stride, int64_t weight_stride, int n, int k, int pairs,
                 int pairs_per_row, int experts, int block_size, const float* weight_scales,
                 int64_t scales_expert_stride, int64_t weight_row_stride,
                 int64_t weight_group_stride, int weight_row_shift) {
  static_assert(kTilePairs == 16 && kTileColumns == kThreads / kWarp * 16);
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const unsigned column_tiles = ceil_div(n, kTileColumns);
  const int first_slot = blockIdx.x / column_tiles * kTilePairs;
  const int first_column = blockIdx.x % column_tiles * kTileColumns + threadIdx.x / kWarp * 16;
  const int columns[2] = {min(first_column + g, n - 1), min(first_column + g + 8, n - 1)};

  await_predecessor();
  const int used = *total, expert = expert_ids[first_slot / block_size];
  int own_pairs[2] = {sorted_ids[first_slot + g], sorted_ids[first_slot + g + 8]};
  if (first_slot >= used || first_column >= n) return;
  const T* rows[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (own_pairs[i] < 0 || own_pairs[i] >= pairs) own_pairs[i] = -1;
    rows[i] = input + max(own_pairs[i], 0) / pairs_per_row * input_stride;
  }
  const bool has_second_half = __any_sync(kAllLanes, own_pairs[1] >= 0);

  // A block of filtered pairs takes no steps, and so gives zeros.
  const int depth = expert >= 0 && expert < experts ? k : 0;
  weights += expert * expert_stride;
  const Scales scales{weight_scales + expert * scales_expert_stride, weight_row_stride,
                      weight_group_stride, weight_row_shift};
  const Fp8* own_weights[2] = {weights + columns[0] * weight_stride,
                               weights + columns[1] * weight_stride};

  constexpr int kGroups = 2;  // measured: the memory is fastest with 256 bytes of a row at a time
  float totals[2][4] = {};
  for (int start = 0; start < depth; start += kGroups * kScaleGroup) {
    // In each group, a lane has four parts of eight columns, in two runs of 16.
    auto column_of = [&](int part) { return start + part / 2 * 64 + 16 * t + part % 2 * 8; };
    uint4 loaded[2 * kGroups][2];
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      const int column = column_of(i / 2 * 2);
      loaded[i / 2][i % 2] = stream_in<16, 256>(own_weights[i % 2] + column, column < k);
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int place = min(start + group * kScaleGroup, k - 1) / kScaleGroup;
      const float own_scales[2] = {scales.at(columns[0], place), scales.at(columns[1], place)};
      auto multiply = [&](int half) {
        float sums[4] = {};
#pragma unroll
        for (int part = 4 * group; part < 4 * group + 4; ++part) {
          // Padding reads the first row, for a result that is dropped. Past the end, weights are
          // zero.
          mma_eight<T>(sums, widen_eight<T>(loaded[part / 2][0], part % 2),
                       widen_eight<T>(loaded[part / 2][1], part % 2),
                       *reinterpret_cast<const uint4*>(rows[half] + min(column_of(part), k - 8)));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) totals[half][i] += sums[i] * own_scales[i / 2];
      };
      multiply(0);
      if (has_second_half) multiply(1);
    }
  }

#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int pair = __shfl_sync(kAllLanes, own_pairs[i / 4], 4 * (2 * t + i % 2));
    if (const int column = first_column + g + i / 2 % 2 * 8; pair >= 0 && column < n) {
      out[pair * out_stride + column] = static_cast<T>(totals[i / 4][i % 4]);
    }
  }
}

}  // namespace sglang

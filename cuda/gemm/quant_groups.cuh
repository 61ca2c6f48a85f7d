// Quantises rows to FP8 e4m3, with a scale for each group of adjacent columns.
#pragma once

#include "../common/fp8.cuh"
#include "../common/reduce.cuh"

namespace sglang {

// 2^lane_bits lanes share a group, and blockIdx.x is the row. If gated, a row of `input` has
// `width` gates and then `width` ups, and silu(gate) * up is what is quantised.
template <typename T, int kVec, int kThreads>
__global__ void __launch_bounds__(kThreads)
    quant_groups(Fp8* out, float* scales, const T* input, int64_t out_stride,
                 int64_t scale_row_stride, int64_t scale_group_stride, int64_t input_stride,
                 int width, int group_size, int lane_bits, int gated, int power_of_two, float eps,
                 float lowest, float highest) {
  const int64_t row = blockIdx.x;
  const int64_t group = (int64_t{block_in_y_and_z()} * kThreads + threadIdx.x) >> lane_bits;
  const int lane = threadIdx.x & (1 << lane_bits) - 1, step = kVec << lane_bits;
  const int begin = min(group * group_size, int64_t{width});
  const int end = begin + min(group_size, width - begin), first = begin + lane * kVec;
  input += row * input_stride;

  auto values_at = [&](int column) {
    const auto values = load<kVec>(input + column);
    if (!gated) return Vec<float, kVec>::from([&](int i) { return values[i]; });
    const auto ups = load<kVec>(input + width + column);
    return Vec<float, kVec>::from([&](int i) { return fast_silu(values[i]) * ups[i]; });
  };
  float largest = eps;
  auto measure = [&](const Vec<float, kVec>& values) {
#pragma unroll
    for (int i = 0; i < kVec; ++i) largest = fmaxf(largest, fabsf(values[i]));
  };

  await_predecessor();
  // Usually a lane has only these values, so they stay in registers.
  const auto kept = first < end ? values_at(first) : Vec<float, kVec>{};
  measure(kept);
#pragma unroll 1
  for (int column = first + step; column < end; column += step) measure(values_at(column));
  for (int bit = 0; bit < lane_bits; ++bit) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1 << bit));
  }
  if (first >= end) return;

  float scale = largest / highest;
  if (power_of_two) scale = __uint_as_float(__float_as_uint(scale) + 0x7fffff & 0x7f800000);
  const float inverse = fminf(1 / scale, FLT_MAX);  // finite, so that zeros stay zeros
  if (lane == 0) scales[row * scale_row_stride + group * scale_group_stride] = scale;
  auto write = [&](int column, const Vec<float, kVec>& values) {
    store(out + row * out_stride + column, round_to_fp8<kVec>([&](int i) {
            const float value = values[i] * inverse;
            return value < lowest ? lowest : value > highest ? highest : value;  // keeps a NaN
          }));
  };
  write(first, kept);
#pragma unroll 1
  for (int column = first + step; column < end; column += step) write(column, values_at(column));
}

}  // namespace sglang

// Rounds tokens to FP8 for Hopper's products, after an optional RMSNorm.
#pragma once

#include "../common/fp8.cuh"
#include "../common/reduce.cuh"

namespace sglang {

// A block for each token. The norm's 1 / rms goes into the token's scale. `gains` may be null.
template <typename T, int kThreads>
__global__ void __launch_bounds__(kThreads)
    linear_inputs(Fp8* out, float* scales, const T* input, const T* gains, int64_t input_stride,
                  int width, float eps) {
  const int64_t token = blockIdx.x;
  input += token * input_stride, out += token * width;
  // Calls visit(column, input, input times gains). Whole batches are loaded before they are used,
  // and a row that is only one batch stays in registers.
  constexpr int kBatch = 4, kStep = 8 * kThreads;
  Vec<T, 8> values[kBatch], factors[kBatch] = {};
  auto each_vector = [&](bool loads, auto visit) {
#pragma unroll 1
    for (int first = 8 * threadIdx.x; first < width; first += kBatch * kStep) {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (loads) values[b] = load<8>(input + min(first + b * kStep, width - 8));
        if (loads && gains) factors[b] = load<8>(gains + min(first + b * kStep, width - 8));
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (first + b * kStep >= width) break;
        visit(first + b * kStep, values[b],
              [&](int i) { return gains ? values[b][i] * factors[b][i] : values[b][i]; });
      }
    }
  };

  launch_dependents();  // the product can load its weights meanwhile
  if (gains && 64 * threadIdx.x < width) prefetch_line(gains + 64 * threadIdx.x);
  await_predecessor();
  float largest = 0, squares = 0;
  each_vector(true, [&](int, const Vec<T, 8>& own, auto gained) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      largest = fmaxf(largest, fabsf(gained(i)));
      squares += own[i] * own[i];
    }
  });
  const float scale = group_reduce<kThreads, kThreads>(largest, Max{}) / kLargestFp8;
  const float inverse = fminf(1 / scale, FLT_MAX);  // finite, so that zeros stay zeros
  each_vector(width > kBatch * kStep, [&](int column, const Vec<T, 8>&, auto gained) {
    store(out + column, round_to_fp8<8>([&](int i) { return gained(i) * inverse; }));
  });
  const float rstd =
      gains ? rsqrtf(group_reduce<kThreads, kThreads>(squares, Sum{}) / width + eps) : 1.f;
  if (threadIdx.x == 0) scales[token] = scale * rstd;
}

}  // namespace sglang

// Quantises each row to FP8 e4m3, scaled so that its largest magnitude becomes the largest FP8
// value.
#pragma once

#include "../common/fp8.cuh"
#include "../common/reduce.cuh"

namespace sglang {

// kLanes threads share a row. They read it twice, and the second read hits the cache.
template <typename T, int kVec, int kLanes, int kThreads>
__global__ void __launch_bounds__(kThreads)
    quant_fp8(Fp8* out, float* scales, const T* input, int64_t rows, int64_t out_stride,
              int64_t scale_stride, int64_t input_stride, int width) {
  const int64_t row = int64_t{blockIdx.x} * (kThreads / kLanes) + threadIdx.x / kLanes;
  const unsigned first = threadIdx.x % kLanes * kVec, end = row < rows ? width : 0;
  input += row * input_stride;

  await_predecessor();
  float largest = 0;
#pragma unroll 4
  for (unsigned column = first; column < end; column += kLanes * kVec) {
    const auto values = load<kVec>(input + column);
#pragma unroll
    for (int i = 0; i < kVec; ++i) largest = fmaxf(largest, fabsf(values[i]));
  }
  const float scale = group_reduce<kLanes, kThreads>(largest, Max{}) / kLargestFp8;
  const float inverse = fminf(1 / scale, FLT_MAX);  // finite, so that zeros stay zeros
  if (first == 0 && row < rows) scales[row * scale_stride] = scale;
#pragma unroll 4
  for (unsigned column = first; column < end; column += kLanes * kVec) {
    const auto values = load<kVec>(input + column);
    store(out + row * out_stride + column,
          round_to_fp8<kVec>([&](int i) { return values[i] * inverse; }));
  }
}

}  // namespace sglang

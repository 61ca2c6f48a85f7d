// Keeps the top-k or top-p part of each row of probabilities, and scales it to sum to one.
#pragma once

#include "threshold.cuh"

namespace sglang {

// A block for each row. `limits`, if given, has each row's own k or p. A NaN counts as zero.
template <typename T, int kVec, int kThreads, int kMassBits>
__global__ void __launch_bounds__(kThreads)
    renorm(float* out, const T* probs, const void* limits, int limits_are_int64, int by_count,
           int64_t k, float p, int64_t out_stride, int64_t row_stride, int vocabulary) {
  __shared__ RadixHistogram histogram;
  const int64_t request = blockIdx.x;
  const BlockRow<T, kVec, kThreads> row{probs + request * row_stride, vocabulary};

  await_predecessor();
  float own_largest = 0, floor = 0;
  row.scan(0.f, [&](float value, int) { own_largest = fmaxf(own_largest, value); });
  if (limits && by_count) k = load_index(limits, limits_are_int64, request);
  if (limits && !by_count) p = static_cast<const float*>(limits)[request];
  if (by_count) {
    if (k > 0 && k < vocabulary) floor = fmaxf(top_k_threshold(row, histogram, own_largest, k), 0);
  } else if (p < 1) {
    const float scale = fminf(1 / group_reduce<kThreads, kThreads>(own_largest, Max{}), FLT_MAX);
    floor = top_p_threshold(
        row, histogram, 0.f, [=](float value) { return to_mass<kMassBits>(value * scale); }, p);
  }

  float sum = 0;
  row.scan(floor, [&](float value, int) { sum += value; });
  sum = group_reduce<kThreads, kThreads>(sum, Sum{});
  for (int first = threadIdx.x * kVec; first < vocabulary; first += kThreads * kVec) {
    const auto values = load<kVec>(row.data + first);
    auto kept = [&](int i) { return values[i] >= floor && values[i] > 0 ? values[i] / sum : 0.f; };
    store(out + request * out_stride + first, Vec<float, kVec>::from(kept));
  }
}

}  // namespace sglang

// RMSNorm, with or without a fused residual addition.
#pragma once

#include "../common/reduce.cuh"

namespace sglang {

// kLanes threads share a row, and each keeps kCached vectors of it in registers. Any part of the
// row that does not fit there is read twice.
//
// Plain:     other = norm(input)
// kAdds:     other += norm(input)
// kResidual: other += input; input = norm(that sum, before it is rounded)
template <typename T, int kVec, int kLanes, int kCached, int kThreads, bool kResidual, bool kAdds>
__global__ void __launch_bounds__(kThreads)
    rmsnorm(T* input, T* other, const T* weight, int64_t rows, int64_t inner_rows,
            int64_t input_outer, int64_t input_inner, int64_t other_outer, int64_t other_inner,
            int width, float eps, float weight_offset, int starts_next) {
  using Values = Vec<float, kVec>;
  constexpr int kStep = kLanes * kVec;
  const int64_t row = int64_t{blockIdx.x} * (kThreads / kLanes) + threadIdx.x / kLanes;
  const RowIndex index(row, inner_rows);
  input += index.offset(input_outer, input_inner);
  other += index.offset(other_outer, other_inner);
  const unsigned first = threadIdx.x % kLanes * kVec;
  const unsigned end = row < rows ? width : 0;  // threads with no row still join the reduction

  auto widen = [](const Vec<T, kVec>& x, const Vec<T, kVec>& residual) {
    return Values::from([&](int i) { return kResidual ? x[i] + residual[i] : x[i]; });
  };
  auto read = [&](unsigned column) {
    const auto x = load<kVec>(input + column);
    return widen(x, kResidual ? load<kVec>(other + column) : x);
  };
  float squares = 0;
  auto accumulate = [&](const Values& values) {
#pragma unroll
    for (int i = 0; i < kVec; ++i) squares += values[i] * values[i];
  };

  if (starts_next) {
    launch_dependents();
    // Or they would queue behind the next kernel's weights.
    for (unsigned column = first; column < end; column += kStep) prefetch_line(weight + column);
  }
  await_predecessor();
  // All the loads are issued before the first of them is used.
  Vec<T, kVec> inputs[kCached] = {}, residuals[kCached] = {}, weights[kCached] = {};
#pragma unroll
  for (int i = 0; i < kCached; ++i) {
    const unsigned column = first + i * kStep;
    if (column < end) {
      inputs[i] = load<kVec>(input + column);
      if constexpr (kResidual || kAdds) residuals[i] = load<kVec>(other + column);
      weights[i] = load<kVec>(weight + column);
    }
  }
#pragma unroll
  for (int i = 0; i < kCached; ++i) accumulate(widen(inputs[i], residuals[i]));
#pragma unroll 1
  for (unsigned column = first + kCached * kStep; column < end; column += kStep) {
    accumulate(read(column));
  }
  const float scale = rsqrtf(group_reduce<kLanes, kThreads>(squares, Sum{}) / width + eps);

  auto write = [&](unsigned column, const Values& values, const Vec<T, kVec>& gains,
                   const Vec<T, kVec>& old) {
    auto sum = [&](int i) { return values[i]; };
    auto normed = [&](int i) { return values[i] * scale * (gains[i] + weight_offset); };
    if constexpr (kResidual) store(other + column, Vec<T, kVec>::from(sum));
    auto result = [&](int i) { return kAdds ? old[i] + normed(i) : normed(i); };
    store((kResidual ? input : other) + column, Vec<T, kVec>::from(result));
  };
#pragma unroll
  for (int i = 0; i < kCached; ++i) {
    const unsigned column = first + i * kStep;
    if (column < end) write(column, widen(inputs[i], residuals[i]), weights[i], residuals[i]);
  }
#pragma unroll 1
  for (unsigned column = first + kCached * kStep; column < end; column += kStep) {
    write(column, read(column), load<kVec>(weight + column),
          kAdds ? load<kVec>(other + column) : Vec<T, kVec>{});
  }
}

}  // namespace sglang

// Chains of pointwise ops as one kernel, bit for bit as in eager torch, which computes each op in
// fp32 and rounds to T after it. So the file is compiled without FMA contraction.
#pragma once

#include "../common/common.cuh"

namespace sglang {

constexpr int kPointwiseThreads = 128;

template <typename V>
__device__ __forceinline__ V sum(V a, V b) {
  return V::from([&](int i) { return a[i] + b[i]; });
}

template <typename V>
__device__ __forceinline__ V product(V a, V b) {
  return V::from([&](int i) { return a[i] * b[i]; });
}

template <typename V>
__device__ __forceinline__ V exact_silu(V x) {
  return V::from([&](int i) { return x[i] / (1 + expf(-x[i])); });
}

// A thread for each vector of the output, which is dense.
struct Place {
  int64_t index, row;
  int column;

  __device__ Place(int width, int vec)
      : index((static_cast<int64_t>(blockIdx.x) * kPointwiseThreads + threadIdx.x) * vec),
        row(index >> 32 ? index / width : static_cast<unsigned>(index) / width),
        column(index - row * width) {}
};

template <typename T, int kVec>
__global__ void __launch_bounds__(kPointwiseThreads)
    gated_residual(T* out, const T* x, const T* gate, const T* update, int64_t x_batch_stride,
                   int64_t x_row_stride, int64_t gate_stride, int64_t update_batch_stride,
                   int64_t update_row_stride, int64_t rows_per_batch, int64_t size, int width) {
  const Place place(width, kVec);
  const RowIndex row(place.row, rows_per_batch);
  await_predecessor();
  if (place.index >= size) return;
  const auto base = load<kVec>(x + row.offset(x_batch_stride, x_row_stride) + place.column);
  const auto step =
      load<kVec>(update + row.offset(update_batch_stride, update_row_stride) + place.column);
  const auto gain = load<kVec>(gate + row.outer * gate_stride + place.column);
  store(out + place.index, sum(base, product(gain, step)));
}

// silu(x + bias); or, if gated, the first half of x + bias times the silu of the second.
template <typename T, int kVec, bool kGated>
__global__ void __launch_bounds__(kPointwiseThreads)
    bias_silu(T* out, const T* x, const T* bias, int64_t row_stride, int64_t size, int width) {
  const Place place(width, kVec);
  await_predecessor();
  if (place.index >= size) return;
  x += place.row * row_stride + place.column;
  bias += place.column;
  const auto first = sum(load<kVec>(x), load<kVec>(bias));
  if constexpr (kGated) {
    const auto gate = sum(load<kVec>(x + width), load<kVec>(bias + width));
    store(out + place.index, product(first, exact_silu(gate)));
  } else {
    store(out + place.index, exact_silu(first));
  }
}

}  // namespace sglang

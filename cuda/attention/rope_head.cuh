// One head of one token, spread over a warp, and its RMSNorm and NeoX rotary embedding.
#pragma once

#include "../common/reduce.cuh"
#include "paged_cache.cuh"

namespace sglang {

// Each lane has kPairs vectors from the first half of a row, and the same from the second half.
template <typename T, int kVec, int kPairs>
struct Halves {
  Vec<T, kVec> xs[kPairs] = {}, ys[kPairs] = {};

  __device__ __forceinline__ static int column_of(int i) {
    return static_cast<int>(i * kWarp + threadIdx.x % kWarp) * kVec;
  }

  // A null row gives zeros.
  __device__ __forceinline__ static Halves read(const T* row, int size) {
    Halves halves;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (!row || column_of(i) >= size / 2) continue;
      halves.xs[i] = load<kVec>(row + column_of(i));
      halves.ys[i] = load<kVec>(row + size / 2 + column_of(i));
    }
    return halves;
  }

  // `convert` makes a vector of Other from each of these.
  template <typename Other, typename Convert>
  __device__ __forceinline__ Halves<Other, kVec, kPairs> converted(Convert convert) const {
    Halves<Other, kVec, kPairs> result;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) result.xs[i] = convert(xs[i]), result.ys[i] = convert(ys[i]);
    return result;
  }

  template <typename Element>
  __device__ __forceinline__ Halves<Element, kVec, kPairs> cached(float scale) const {
    return converted<Element>([&](const auto& own) { return as_cached<Element>(own, scale); });
  }

  __device__ __forceinline__ void write(T* row, int size) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (column_of(i) >= size / 2) continue;
      store(row + column_of(i), xs[i]);
      store(row + size / 2 + column_of(i), ys[i]);
    }
  }
};

// `angles` has the cosines and then the sines. Without `rotates` they are ignored, and likewise the
// gains without `normalises`.
template <typename T, int kVec, int kPairs>
__device__ __forceinline__ Halves<T, kVec, kPairs> rotate_head(
    const Halves<T, kVec, kPairs>& head, bool normalises, const Halves<T, kVec, kPairs>& gains,
    bool rotates, const Halves<float, kVec, kPairs>& angles, int size, float eps,
    float gain_offset) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
#pragma unroll
    for (int j = 0; j < kVec; ++j) {
      squares += head.xs[i][j] * head.xs[i][j] + head.ys[i][j] * head.ys[i][j];
    }
  }
  const float rstd = normalises ? rsqrtf(warp_reduce(squares, Sum{}) / size + eps) : 1.f;
  Halves<T, kVec, kPairs> rotated;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    auto x = [&](int j) {
      return normalises ? head.xs[i][j] * rstd * (gains.xs[i][j] + gain_offset) : head.xs[i][j];
    };
    auto y = [&](int j) {
      return normalises ? head.ys[i][j] * rstd * (gains.ys[i][j] + gain_offset) : head.ys[i][j];
    };
    auto cos = [&](int j) { return rotates ? angles.xs[i][j] : 1.f; };
    auto sin = [&](int j) { return rotates ? angles.ys[i][j] : 0.f; };
    rotated.xs[i] = Vec<T, kVec>::from([&](int j) { return x(j) * cos(j) - y(j) * sin(j); });
    rotated.ys[i] = Vec<T, kVec>::from([&](int j) { return y(j) * cos(j) + x(j) * sin(j); });
  }
  return rotated;
}

}  // namespace sglang

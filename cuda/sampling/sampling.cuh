// Draws one token for each row of logits, with that row's own temperature, filters and seed.
#pragma once

#include "threshold.cuh"

namespace sglang {

// SplitMix64's output function.
__device__ __forceinline__ uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

__device__ __forceinline__ uint64_t random_bits(uint64_t seed, uint64_t offset) {
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
  return scramble(scramble(seed + kGolden) + (offset + 1) * kGolden);
}

// Inverse-CDF sampling, in order of token id: first finds which warp's segment the draw falls in,
// then the token within it.
template <typename T, int kVec, int kThreads, typename Weigh>
__device__ __forceinline__ void draw(const BlockRow<T, kVec, kThreads>& row, float floor,
                                     Weigh weigh, uint64_t random, int* token) {
  __shared__ int chosen_begin;
  __shared__ uint64_t chosen_point;
  const int segment = ceil_div(row.size / kVec, kThreads / kWarp) * kVec;
  const int begin = threadIdx.x / kWarp * segment;
  uint64_t mass = 0;
  row.template scan<kWarp>(begin, min(begin + segment, row.size), floor,
                           [&](float value, int) { mass += weigh(value); });
  const auto [before, total] = block_prefix_sum<kThreads>(mass);
  uint64_t point = __umul64hi(random, total);
  const uint64_t before_warp = __shfl_sync(kAllLanes, before, 0);
  if (before <= point && point < before + mass) {
    chosen_begin = begin;
    chosen_point = point - before_warp;
  }
  __syncthreads();

  point = chosen_point;
  for (int first = chosen_begin; first < row.size; first += kThreads * kVec) {
    const int own = first + threadIdx.x * kVec;
    uint32_t masses[kVec] = {};
    mass = 0;
    if (own < row.size) {
      const auto values = load<kVec>(row.data + own);
#pragma unroll
      for (int i = 0; i < kVec; ++i) mass += masses[i] = values[i] >= floor ? weigh(values[i]) : 0;
    }
    auto [reached, chunk] = block_prefix_sum<kThreads>(mass);
#pragma unroll
    for (int i = 0; i < kVec; ++i) {
      if (reached <= point && point < reached + masses[i]) *token = own + i;
      reached += masses[i];
    }
    if (point < chunk) return;
    point -= chunk;
  }
}

// It passes over a NaN, and notes that there was one.
template <typename T, int kVec>
__device__ __forceinline__ float largest_in(const Vec<T, kVec>& values, bool& saw_nan) {
  if constexpr (sizeof(T) == 2 && kVec > 1) {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    const Pair* pairs = reinterpret_cast<const Pair*>(values.pairs);
    Pair most = pairs[0], or_nan = most;
#pragma unroll
    for (int i = 1; i < kVec / 2; ++i)
      most = __hmax2(most, pairs[i]), or_nan = __hmax2_nan(or_nan, pairs[i]);
    saw_nan |= __hisnan(__hmax_nan(or_nan.x, or_nan.y));
    return static_cast<float>(__hmax(most.x, most.y));
  } else {
    float most = -INFINITY;
#pragma unroll
    for (int i = 0; i < kVec; ++i) most = fmaxf(most, values[i]), saw_nan |= isnan(values[i]);
    return most;
  }
}

// A block for each row. A NaN counts as masked, and a row with nothing left gives token 0.
// `invalid` may be null. It marks the rows that have a NaN, or whose largest logit is infinite.
template <typename T, int kVec, int kThreads, int kMassBits, int kGreedyBelowMillionths>
__global__ void __launch_bounds__(kThreads, 1)
    sampling(int* tokens, int* invalid, const T* logits, const float* temperatures,
             const int64_t* seeds, const void* offsets, const int* top_ks, const float* top_ps,
             const float* min_ps, int offsets_are_int64, int64_t row_stride, int vocabulary) {
  __shared__ RadixHistogram histogram;
  const int64_t request = blockIdx.x;
  const BlockRow<T, kVec, kThreads> row{logits + request * row_stride, vocabulary};

  await_predecessor();
  const float temperature = temperatures[request];
  const int top_k = top_ks ? top_ks[request] : 0;
  const float top_p = top_ps ? top_ps[request] : 1.f;

  float own_largest = -INFINITY;
  uint32_t own_index = 0;
  bool saw_nan = false;
  Vec<T, kVec> own_best{};
  row.template each_vector<kThreads>(0, vocabulary, [&](const Vec<T, kVec>& values, int first) {
    const float most = largest_in(values, saw_nan);
    if (most > own_largest) own_largest = most, own_index = first, own_best = values;
  });
  int place = 0;
#pragma unroll
  for (int i = kVec - 1; i >= 0; --i) place = own_best[i] == own_largest ? i : place;
  own_index += place;
  const bool has_nan = __syncthreads_or(saw_nan);
  // The index is inverted so that the lowest wins a tie.
  const uint64_t best =
      group_reduce<kThreads, kThreads>(uint64_t{to_key(own_largest)} << 32 | ~own_index, Max{});
  const float largest = from_key(best >> 32);
  if (invalid && threadIdx.x == 0) invalid[request] = has_nan || isinf(largest);
  const bool greedy = !(temperature >= kGreedyBelowMillionths * 1e-6f) || top_k == 1 || top_p <= 0;
  if (greedy || isinf(largest)) {
    if (threadIdx.x == 0) tokens[request] = ~static_cast<uint32_t>(best);
    return;
  }

  const float scale = 1.4426950408889634f / temperature;
  auto weigh = [=](float value) { return to_mass<kMassBits>(exp2f((value - largest) * scale)); };
  float floor = kNoFloor;
  if (top_k > 0 && top_k < vocabulary) floor = top_k_threshold(row, histogram, own_largest, top_k);
  if (top_p < 1) floor = top_p_threshold(row, histogram, floor, weigh, top_p);
  if (const float min_p = min_ps ? min_ps[request] : 0.f; min_p > 0) {
    floor = fmaxf(floor, largest + __log2f(fminf(min_p, 1)) / scale);
  }
  const uint64_t random =
      random_bits(seeds[request], load_index(offsets, offsets_are_int64, request));
  draw(row, floor, weigh, random, tokens + request);
}

}  // namespace sglang

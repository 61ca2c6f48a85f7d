// Top-k and top-p as thresholds on a row, found by one block with a radix select instead of a sort.
// Weights are integers, so their sums are exact, and the result does not depend on the order of the
// atomics.
#pragma once

#include <cfloat>

#include "../common/reduce.cuh"

namespace sglang {

// A `floor` that lets every value through except NaN and minus infinity.
constexpr float kNoFloor = -FLT_MAX;

// A probability relative to the row's largest, in fixed point.
template <int kMassBits>
__device__ __forceinline__ uint32_t to_mass(float relative) {
  return __float2uint_rn(relative * static_cast<float>(1u << kMassBits));
}

template <typename T, int kVec, int kThreads>
struct BlockRow {
  const T* data;
  int size;

  // Calls visit(vector, index of its first value) for [begin, end), which kLanes threads share.
  template <int kLanes, typename Visit>
  __device__ __forceinline__ void each_vector(int begin, int end, Visit visit) const {
    constexpr int kBatch = 4, kStep = kLanes * kVec;
#pragma unroll 1
    for (int first = begin + threadIdx.x % kLanes * kVec; first < end; first += kBatch * kStep) {
      Vec<T, kVec> batch[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b)
        batch[b] = load<kVec>(data + min(first + b * kStep, end - kVec));
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (first + b * kStep < end) visit(batch[b], first + b * kStep);
      }
    }
  }

  // Calls visit(value, index) for the values at or above `floor` in [begin, end).
  template <int kLanes, typename Visit>
  __device__ __forceinline__ void scan(int begin, int end, float floor, Visit visit) const {
    each_vector<kLanes>(begin, end, [&](const Vec<T, kVec>& values, int first) {
      float largest = values[0];
#pragma unroll
      for (int i = 1; i < kVec; ++i) largest = fmaxf(largest, values[i]);
      if (!(largest >= floor)) return;
#pragma unroll
      for (int i = 0; i < kVec; ++i) {
        if (values[i] >= floor) visit(values[i], first + i);
      }
    });
  }

  template <typename Visit>
  __device__ __forceinline__ void scan(float floor, Visit visit) const {
    scan<kThreads>(0, size, floor, visit);
  }
};

constexpr int kRadixBits = 11, kRadixBins = 1 << kRadixBits;

// 64-bit bins in two halves, because shared memory has no native 64-bit atomic addition.
struct RadixHistogram {
  uint32_t low[kRadixBins], high[kRadixBins];
  uint32_t chosen_bin;
  uint64_t still_needed;

  __device__ void add(int bin, uint32_t weight) {
    if (weight != 0 && atomicAdd(&low[bin], weight) + weight < weight) atomicAdd(&high[bin], 1);
  }
  __device__ uint64_t take(int bin) {
    const uint64_t weight = uint64_t{high[bin]} << 32 | low[bin];
    low[bin] = high[bin] = 0;
    return weight;
  }
};

// Considers only the values at or above `floor`. Returns the highest threshold for which the values
// at or above it have a total weight of at least needed_of(the weight of all of them).
template <typename T, int kVec, int kThreads, typename Weigh, typename Needed>
__device__ __forceinline__ float find_threshold(const BlockRow<T, kVec, kThreads>& row,
                                                RadixHistogram& histogram, float floor, Weigh weigh,
                                                Needed needed_of) {
  static_assert(kRadixBins == 2 * kThreads, "each thread owns two bins");
  constexpr int kRounds =
      sizeof(T) == 2 ? 2 : 3;  // a 16-bit float uses only the top 19 bits of fp32
  const int upper_bin = kRadixBins - 1 - 2 * threadIdx.x;
  histogram.take(upper_bin);
  histogram.take(upper_bin - 1);
  __syncthreads();

  uint32_t prefix = 0, settled = 0;
  uint64_t needed = 0;
#pragma unroll 1
  for (int round = 1; round <= kRounds; ++round) {
    const int shift = max(32 - round * kRadixBits, 0);
    row.scan(floor, [&](float value, int) {
      const uint32_t key = to_key(value);
      if ((key & settled) == prefix) histogram.add((key ^ prefix) >> shift, weigh(value));
    });
    __syncthreads();
    const uint64_t upper = histogram.take(upper_bin), lower = histogram.take(upper_bin - 1);
    const auto [above, total] = block_prefix_sum<kThreads>(upper + lower);
    if (total == 0) break;
    if (round == 1) needed = min(max(needed_of(total), uint64_t{1}), total);
    if (above < needed && needed <= above + upper + lower) {
      const bool in_upper = needed <= above + upper;
      histogram.chosen_bin = in_upper ? upper_bin : upper_bin - 1;
      histogram.still_needed = needed - above - (in_upper ? 0 : upper);
    }
    __syncthreads();
    prefix |= histogram.chosen_bin << shift;
    settled = ~0u << shift;
    needed = histogram.still_needed;
    floor = fmaxf(floor, from_key(prefix));
  }
  return floor;
}

// The threshold that keeps the k largest values, and any that tie with the smallest of them.
// `own_largest` is the largest value that scan() gives this thread.
template <typename T, int kVec, int kThreads>
__device__ __forceinline__ float top_k_threshold(const BlockRow<T, kVec, kThreads>& row,
                                                 RadixHistogram& histogram, float own_largest,
                                                 int k) {
  // If k threads each hold a value of at least v, the threshold is at least v. Using v as the floor
  // usually keeps nearly all of the row out of the histogram.
  uint32_t reached = 0;
  const uint32_t own_key = to_key(own_largest);
  for (int bit = 31; bit >= 16 && k <= kThreads; --bit) {
    if (__syncthreads_count(own_key >= (reached | 1u << bit)) >= k) reached |= 1u << bit;
  }
  return find_threshold(
      row, histogram, fmaxf(kNoFloor, from_key(reached)), [](float) { return 1u; },
      [=](uint64_t) { return static_cast<uint64_t>(k); });
}

// The threshold that keeps the smallest set of largest values with a share p of the mass above
// `floor`, and any that tie with them.
template <typename T, int kVec, int kThreads, typename Weigh>
__device__ __forceinline__ float top_p_threshold(const BlockRow<T, kVec, kThreads>& row,
                                                 RadixHistogram& histogram, float floor,
                                                 Weigh weigh, float p) {
  return find_threshold(row, histogram, floor, weigh, [=](uint64_t total) {
    return static_cast<uint64_t>(__double2ull_ru(static_cast<double>(total) * p));
  });
}

}  // namespace sglang
